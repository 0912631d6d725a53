"""Known bugs of the scheduler, in which the engine's loop keeps turning but no request moves."""

from stallscope_probe.bugs.entry import NO_FIX, Basis, Bug, InFinding, Patch, Sign, Span, up_to

_NOTHING_RUNS = (InFinding(verdicts=("engine_stalled",), shows=Sign.NOTHING_RUNS),)
_ONLY_PREEMPTS = (InFinding(verdicts=("engine_stalled",), shows=Sign.ONLY_PREEMPTS),)
_FULL_CACHE = {"kv_fills_up": bool}
_STUCK_LOADS = "No request runs, and some wait or stay deferred for good. A prefill node that is down looks the same."
_RARER = "A larger KV cache, or a lower --max-num-seqs, makes it rarer."

BUGS = (
    Bug(
        id="kv-null-block",
        title="The start-up check counts a reserved KV block as usable, so a request near the length limit never fits",
        spans=up_to((0, 29, 0)),
        needs="a KV cache no larger than one request of full length",
        conditions={"kv_is_tight": bool},
        workaround="Lower --max-model-len by one block.",
        patch=Patch(
            does="refuses a prompt that cannot fit, and ends an answer where the KV cache ends",
            stages=("scheduler",),
            obstacle=lambda config: (
                bool(config.get("sliding_window") or config.get("mamba")) and "the model mixes kinds of attention"
            ),
        ),
        signs="No request runs, some wait, and the KV cache is empty.",
        signatures=_NOTHING_RUNS,
        issue=35541,
        basis=(Basis.READ, Basis.RAN, Basis.RAN),
    ),
    Bug(
        id="swa-admission-stall",
        title="The scheduler wants room for a whole prompt even in sliding-window layers, which never need it",
        spans=(Span((0, 19, 0), (0, 20, 0)),),
        needs="a model with both full and sliding-window layers, and a KV cache size below the length limit",
        conditions={"sliding_window": bool, "reserves_whole_prompt": bool, "kv_is_below_limit": bool},
        workaround="Pass --no-scheduler-reserve-full-isl.",
        signs="From the first long prompt on, no request runs, some wait, and the KV cache is empty.",
        signatures=_NOTHING_RUNS,
        issue=39734,
        basis=(Basis.READ, Basis.THREAD, Basis.THREAD),
    ),
    Bug(
        id="kv-prefill-thrash",
        title="A prompt is admitted when its first chunk fits, preempted when the rest does not, and begun again",
        spans=up_to(NO_FIX),
        needs="chunked prefill without --scheduler-reserve-full-isl, and long prompts in a small KV cache",
        conditions={"chunked_prefill": bool, "reserves_whole_prompt": lambda reserves: not reserves},
        triggers=_FULL_CACHE,
        unusual_fix=("0.19.0", "From vLLM 0.19.0, --scheduler-reserve-full-isl prevents it and is the default."),
        workaround="Lower --max-num-seqs.",
        signs="The KV cache is full, the number of preemptions rises, and hardly any token is generated.",
        signatures=_ONLY_PREEMPTS,
        issue=21809,
    ),
    Bug(
        id="mamba-align-livelock",
        title="A full encoder cache cuts a chunk short, and Mamba's alignment rounds the rest down to nothing",
        spans=(Span((0, 15, 0), (0, 28, 0)),),
        needs="a multimodal hybrid model with prefix caching, and several large images or videos in one prompt",
        conditions={"mamba": bool, "multimodal": bool, "aligns_mamba": bool},
        unusual_fix=("0.28.0", "vLLM 0.28.0 fixes it, although one later report says otherwise."),
        workaround="Pass --no-enable-prefix-caching, or allow one item per prompt.",
        signs="The engine keeps scheduling, but the request gets neither a token nor an error.",
        signatures=_NOTHING_RUNS,
        issue=40707,
    ),
    Bug(
        id="kv-load-overcommit",
        title="Two KV loads leave too few blocks for either request to finish, and neither can be preempted",
        spans=up_to((0, 23, 0)),
        needs="a KV connector that loads asynchronously, and a nearly full cache",
        conditions={"loads_kv": bool},
        triggers=_FULL_CACHE,
        workaround=_RARER,
        signs=_STUCK_LOADS,
        issue=45388,
    ),
    Bug(
        id="kv-load-draft-blocks",
        title="A finished KV load needs blocks for its draft tokens, which nobody has reserved",
        spans=up_to((0, 31, 0)),
        needs="a KV connector that loads asynchronously, speculative decoding, and a nearly full cache",
        conditions={"loads_kv": bool, "spec_method": lambda method: method != "none"},
        triggers=_FULL_CACHE,
        workaround=_RARER,
        patch=Patch(
            does="starts a KV load only if all loads in flight keep room for their draft tokens",
            stages=("scheduler",),
            obstacle=lambda config: int(config["minor"]) < 23 and "vLLM reserves no blocks for loads before 0.23.0",
        ),
        signs=_STUCK_LOADS,
        issue=57104,
        basis=(Basis.READ, Basis.RAN, Basis.INFERRED),
    ),
    Bug(
        id="kv-load-stranded",
        title="The scheduler stops at a request that does not fit, before the finished KV load that holds the blocks",
        spans=up_to((0, 31, 0)),
        needs="a KV connector that loads asynchronously, and a nearly full cache",
        conditions={"loads_kv": bool},
        triggers=_FULL_CACHE,
        workaround=f"{_RARER} Avoid --scheduling-policy priority, which makes it likelier.",
        signs=_STUCK_LOADS,
        issue=45406,
    ),
    Bug(
        id="deferred-free-preemption",
        title="A preempted request frees its blocks only after its step, so the scheduler goes on to preempt others",
        spans=(Span((0, 24, 0), (0, 30, 0)),),
        needs="a KV consumer with async scheduling or PP, and a full cache",
        conditions={"kv_role": lambda role: role in ("kv_consumer", "kv_both"), "overlaps_steps": bool},
        triggers=_FULL_CACHE,
        workaround="Pass --no-async-scheduling, and use no PP.",
        signs="Preemptions come in bursts while the KV cache is full.",
        signatures=_ONLY_PREEMPTS,
        issue=49674,
        basis=(Basis.READ, Basis.THREAD, Basis.READ),
    ),
)
