"""Known bugs of the ways in which an engine reaches its workers."""

from stallscope_probe.bugs.entry import NO_FIX, Basis, Bug, InFinding, Sign, Span, above_one, up_to, upstream

LOST_WAKEUP = Bug(
    id="shm-lost-wakeup",
    title="An idle worker sleeps without a time limit, and the notice that should wake it can be lost",
    spans=(Span((0, 18, 0), (0, 27, 0)),),
    releases="0.18.0 to 0.26.0",
    needs="workers in processes of their own",
    conditions={"uses_queues": bool},
    fix="vLLM 0.27.0 fixes it.",
    fixed_in="0.27.0",
    workaround="None is known.",
    patch="Has a sleeping reader look at its queue once a second.",
    patch_is_local=True,
    signs="After an idle second, a worker sleeps on its queue though a message lies in it, and the others wait.",
    signatures=(InFinding(verdicts=("rank_stalled",), role="worker", waits="read", shows=Sign.UNREAD_MESSAGE),),
    link=upstream(45224),
    basis=(Basis.READ, Basis.RAN, Basis.READ),
)

ERROR_UNREPORTED = Bug(
    id="worker-error-unreported",
    title="Only the output rank tells the engine of its exception, so another rank's leaves its peers waiting",
    spans=up_to(NO_FIX),
    releases="all; 0.15.0 to 0.35.0 were examined",
    needs="TP or PP above 1, with workers in processes of their own",
    conditions={"uses_queues": bool, "ranks": above_one},
    fix="No release fixes it yet.",
    workaround="Lower VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS.",
    patch="Ends such a worker after an exception in a step, so that vLLM crashes at once.",
    patch_is_optional=True,
    follows_a_failure=True,
    signs="One rank logs an exception, notices follow, and the RPC times out 300 s later.",
    signatures=(InFinding(verdicts=("rank_failed",), role="worker", shows=Sign.UNREPORTED_ERROR),),
    link=upstream(23985),
    basis=(Basis.READ, Basis.RAN, Basis.READ),
)

RAY_COMPILED_GRAPH = Bug(
    id="ray-compiled-graph",
    title="The channels of Ray's compiled graph stall, mostly across nodes with PP",
    spans=up_to((0, 33, 0)),
    releases="to 0.20.2 by default; to 0.32.0 by choice",
    needs="the Ray executor with its compiled graph",
    conditions={"uses_ray_graph": bool},
    fix="From vLLM 0.21.0 the default Ray executor has no such channels.",
    fixed_in="0.21.0",
    workaround="Set VLLM_USE_RAY_V2_EXECUTOR_BACKEND=1 (from 0.20.0), or use the mp executor.",
    signs="RayChannelTimeoutError after 300 s. Any stuck worker gives the same.",
    link=upstream(27116),
    basis=(Basis.READ, Basis.THREAD, Basis.READ),
)
