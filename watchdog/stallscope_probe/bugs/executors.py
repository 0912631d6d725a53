"""Known bugs of the executors, through which an engine reaches its workers."""

from stallscope_probe.bugs import facts
from stallscope_probe.bugs.entry import NO_FIX, Basis, Bug, InFinding, Patch, Sign, Span, above_one, up_to

BUGS = (
    Bug(
        id="shm-lost-wakeup",
        title="An idle worker sleeps without a time limit, and the notification that should wake it can be lost",
        spans=(Span((0, 18, 0), (0, 27, 0)),),
        needs="workers in processes of their own",
        conditions={"uses_queues": bool},
        workaround="No workaround is known.",
        patch=Patch(does="makes a sleeping reader look at its queue once a second", stages=("worker", "scheduler")),
        signs="After an idle second, a worker sleeps although its queue holds a message, and the others wait for it.",
        signatures=(InFinding(verdicts=("rank_stalled",), role="worker", waits="read", shows=Sign.UNREAD_MESSAGE),),
        issue=45224,
        basis=(Basis.READ, Basis.RAN, Basis.READ),
    ),
    Bug(
        id="worker-error-unreported",
        title="Only the output rank reports an exception to the engine, so one on any other rank becomes a hang",
        spans=up_to(NO_FIX),
        needs="TP or PP above 1, with workers in processes of their own",
        conditions={"uses_queues": bool, "ranks": above_one},
        workaround="Lower VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, so that vLLM gives up sooner.",
        patch=Patch(
            does="makes a worker exit if its exception would not reach the engine, so that vLLM stops at once",
            stages=("worker",),
            is_optional=True,
            obstacle=lambda config: (
                facts.groups_may_change(config) and "vLLM is set up to keep running after a rank fails"
            ),
        ),
        follows_a_failure=True,
        signs="One rank logs an exception, the other ranks wait for it, and the RPC times out 300 s later.",
        signatures=(InFinding(verdicts=("rank_failed",), role="worker", shows=Sign.UNREPORTED_ERROR),),
        issue=23985,
        basis=(Basis.READ, Basis.RAN, Basis.READ),
    ),
    Bug(
        id="ray-compiled-graph",
        title="The channels of Ray's compiled graph stall, mostly across nodes with PP",
        spans=up_to((0, 33, 0)),
        needs="the Ray executor with its compiled graph",
        conditions={"uses_ray_graph": bool},
        unusual_fix=("0.21.0", "From vLLM 0.21.0, the default Ray executor has no such channels."),
        workaround="Set VLLM_USE_RAY_V2_EXECUTOR_BACKEND=1 (from 0.20.0), or use the mp executor.",
        signs="The engine raises RayChannelTimeoutError after 300 s. Any stuck worker causes the same error.",
        issue=27116,
        basis=(Basis.READ, Basis.THREAD, Basis.READ),
    ),
)
