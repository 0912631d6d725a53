"""Known bugs of DP engines that run in lockstep."""

from stallscope_probe.bugs.entry import AtDivergence, Basis, Bug, InFinding, Patch, SidePattern, Sign, Span, above_one

_IN_LOCKSTEP = {"dp": above_one, "moe": bool}
_ANY_WAIT = ("collective_mismatch", "step_skew", "deadlock", "rank_stalled")

BUGS = (
    Bug(
        id="external-launcher-empty-step",
        title="Under the external launcher, a step with no tokens skips the DP all-reduce",
        spans=(Span((0, 11, 0), (0, 11, 1)), Span((0, 12, 0), (0, 34, 0), runner="v2")),
        needs="the external launcher with DP above 1",
        conditions={"executor": lambda executor: executor == "external_launcher", "dp": above_one},
        unusual_fix=("0.11.1; 0.34.0 for the V2 model runner", "vLLM 0.11.1 fixes it, and 0.34.0 for the V2 runner."),
        workaround="Run DP with `vllm serve` instead of the external launcher.",
        patch=Patch(
            does="follows a step that has no tokens with a dummy step",
            stages=("worker",),
            needs_every_rank=True,
            obstacle=lambda config: 12 <= int(config["minor"]) < 15 and "it fits the V2 model runner only from 0.15.0",
        ),
        signs="After a step with no tokens, a rank asks whether any rank is unfinished while its peers open a step.",
        signatures=(
            AtDivergence(
                some=SidePattern(asks_if_unfinished=True, has={"follows_empty_step": True}),
                rest=SidePattern(has={"opens_step": True}),
            ),
        ),
        issue=28774,
        basis=(Basis.READ, Basis.RAN, Basis.RAN),
    ),
    Bug(
        id="dp-pause-race",
        title="A late wake-up restarts a DP engine that has reported itself paused",
        spans=(Span((0, 17, 0), (0, 21, 0)), Span((0, 16, 0), (0, 17, 0), is_examined=False)),
        needs="a MoE model with DP above 1, and a caller that pauses it",
        conditions=_IN_LOCKSTEP,
        triggers={"is_paused": bool},
        workaround="Stop sending requests and let the engines drain before you pause them.",
        signs="One replica is in the DP all-reduce of a dummy step while the others run the caller's RPC.",
        signatures=(InFinding(verdicts=_ANY_WAIT, shows=Sign.DUMMY_STEP_BESIDE_TASK),),
        issue=36594,
    ),
    Bug(
        id="dp-duplicate-resume",
        title="On a second resume, DP engines that already run skip an all-reduce which the others enter",
        spans=(Span((0, 21, 0), (0, 35, 0)),),
        needs="a MoE model with DP above 1, and a caller that resumes it twice",
        conditions=_IN_LOCKSTEP,
        triggers={"is_paused": bool},
        workaround="Send no request until the resume has returned. Waking the KV cache counts as a resume.",
        patch=Patch(
            does="ignores a resume while the engines are not paused",
            stages=("engine",),
            needs_every_rank=True,
        ),
        signs="One engine is in has_unfinished_dp under resume_scheduler, while another's workers wait in the DP sync.",
        signatures=(InFinding(verdicts=_ANY_WAIT, in_stack=("has_unfinished_dp", "resume_scheduler")),),
        issue=55229,
        basis=(Basis.READ, Basis.RAN, Basis.THREAD),
    ),
    Bug(
        id="dp-drain-latch",
        title="The DP coordinator counts paused engines as running once a request has reached them",
        spans=(Span((0, 21, 0), (0, 29, 0)),),
        needs="a MoE model with DP above 1, and a request that arrives during a pause",
        conditions=_IN_LOCKSTEP,
        triggers={"is_paused": bool},
        workaround="Send no request while vLLM is paused.",
        signs="wait_for_requests_to_drain runs into its timeout although every engine is idle.",
        issue=51476,
    ),
)
