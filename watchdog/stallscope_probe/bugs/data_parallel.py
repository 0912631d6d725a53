"""Known bugs of DP engines that run in lockstep."""

from stallscope_probe.bugs.entry import (
    AtDivergence,
    Basis,
    Bug,
    InFinding,
    SidePattern,
    Sign,
    Span,
    above_one,
    upstream,
)

_IN_LOCKSTEP = {"dp": above_one, "moe": bool}
_ANY_WAIT = ("collective_mismatch", "step_skew", "deadlock", "rank_stalled")

EMPTY_STEP = Bug(
    id="external-launcher-empty-step",
    title="Under the external launcher, a step with no tokens skips the DP all-reduce",
    spans=(Span((0, 11, 0), (0, 11, 1)), Span((0, 12, 0), (0, 34, 0), runner="v2")),
    releases="0.11.0; with the V2 model runner, 0.12.0 to 0.33.0",
    needs="the external launcher with DP above 1",
    conditions={"executor": lambda executor: executor == "external_launcher", "dp": above_one},
    fix="vLLM 0.11.1 fixes it, and 0.34.0 for the V2 model runner.",
    fixed_in="0.11.1; 0.34.0 for the V2 model runner",
    signs="After a step with no tokens, a rank asks whether any is unfinished while its peers open a step.",
    link=upstream(28774),
    workaround="Run DP with `vllm serve` instead of the external launcher.",
    patch="Follows a step that has no tokens with a dummy step.",
    signatures=(
        AtDivergence(
            some=SidePattern(asks_if_unfinished=True, has={"follows_empty_step": True}),
            rest=SidePattern(has={"opens_step": True}),
        ),
    ),
)

PAUSE_RACE = Bug(
    id="dp-pause-race",
    title="A late wake-up restarts a DP engine that has reported itself paused",
    spans=(Span((0, 17, 0), (0, 21, 0)), Span((0, 16, 0), (0, 17, 0), is_examined=False)),
    releases="0.17.0 to 0.20.2",
    needs="a MoE model with DP above 1, and a caller that pauses it",
    conditions=_IN_LOCKSTEP,
    triggers={"is_paused": bool},
    fix="vLLM 0.21.0 fixes it.",
    fixed_in="0.21.0",
    workaround="Send no more requests, and let the engines drain, before you pause.",
    signs="One replica is in a dummy step's DP all-reduce while the others run the caller's RPC.",
    signatures=(InFinding(verdicts=_ANY_WAIT, shows=Sign.DUMMY_STEP_BESIDE_TASK),),
    link=upstream(36594),
    basis=(Basis.READ, Basis.THREAD, Basis.INFERRED),
)

DUPLICATE_RESUME = Bug(
    id="dp-duplicate-resume",
    title="On a second resume, DP engines that already run skip an all-reduce which the others enter",
    spans=(Span((0, 21, 0), (0, 35, 0)),),
    releases="0.21.0 to 0.34.0",
    needs="a MoE model with DP above 1, and a caller that resumes it twice",
    conditions=_IN_LOCKSTEP,
    triggers={"is_paused": bool},
    fix="vLLM 0.35.0 fixes it.",
    fixed_in="0.35.0",
    workaround="Admit no request until the resume has returned. Waking the KV cache counts as a resume.",
    patch="Ignores a resume while no pause is in force.",
    signs="One engine is in has_unfinished_dp under resume_scheduler, and another replica's workers in the DP sync.",
    signatures=(InFinding(verdicts=_ANY_WAIT, in_stack=("has_unfinished_dp", "resume_scheduler")),),
    link=upstream(55229),
    basis=(Basis.READ, Basis.RAN, Basis.THREAD),
)

DRAIN_LATCH = Bug(
    id="dp-drain-latch",
    title="The DP coordinator takes paused engines for running once a request has reached them",
    spans=(Span((0, 21, 0), (0, 29, 0)),),
    releases="0.21.0 to 0.28.0",
    needs="a MoE model with DP above 1, and a request that comes during a pause",
    conditions=_IN_LOCKSTEP,
    triggers={"is_paused": bool},
    fix="vLLM 0.29.0 fixes it.",
    fixed_in="0.29.0",
    workaround="Send nothing while it is paused.",
    signs="wait_for_requests_to_drain runs to its timeout with every engine idle.",
    link=upstream(51476),
    basis=(Basis.READ, Basis.THREAD, Basis.INFERRED),
)
