"""Known bugs in which the engine's loop turns and no request moves."""

from stallscope_probe.bugs.entry import NO_FIX, Basis, Bug, InFinding, Sign, Span, up_to, upstream

_NOTHING_RUNS = (InFinding(verdicts=("engine_stalled",), shows=Sign.NOTHING_RUNS),)
_ONLY_PREEMPTS = (InFinding(verdicts=("engine_stalled",), shows=Sign.ONLY_PREEMPTS),)
_FULL_CACHE = {"kv_fills_up": bool}
_OF_LOADS = "No request runs, and some wait or are deferred for good. A prefill node that is down looks the same."
_RARER = "A larger KV cache, or a lower --max-num-seqs, makes it rarer."

NULL_BLOCK = Bug(
    id="kv-null-block",
    title="The start-up check counts a reserved KV block, so a request near the length limit never fits",
    spans=up_to((0, 29, 0)),
    releases="to 0.28.0",
    needs="a KV cache no larger than one request of full length",
    conditions={"kv_is_tight": bool},
    fix="vLLM 0.29.0 fixes it.",
    fixed_in="0.29.0",
    workaround="Lower --max-model-len by one block.",
    patch="Fails a prompt that cannot fit, and ends an answer where the cache does.",
    patch_is_local=True,
    patch_is_refused=lambda config, _: config.get("sliding_window") or config.get("mamba"),
    signs="No request runs, some wait, and the KV cache is empty.",
    signatures=_NOTHING_RUNS,
    link=upstream(35541),
    basis=(Basis.READ, Basis.RAN, Basis.RAN),
)

SWA_ADMISSION = Bug(
    id="swa-admission-stall",
    title="Admission wants room for a whole prompt in sliding-window layers too",
    spans=(Span((0, 19, 0), (0, 20, 0)),),
    releases="0.19.0 and 0.19.1",
    needs="full and sliding-window layers, and a KV cache size below the length limit",
    conditions={"sliding_window": bool, "reserves_whole_prompt": bool, "kv_is_below_limit": bool},
    fix="vLLM 0.20.0 fixes it.",
    fixed_in="0.20.0",
    workaround="Pass --no-scheduler-reserve-full-isl.",
    signs="From the first long prompt on, no request runs, some wait, and the KV cache is empty.",
    signatures=_NOTHING_RUNS,
    link=upstream(39734),
    basis=(Basis.READ, Basis.THREAD, Basis.THREAD),
)

PREFILL_THRASH = Bug(
    id="kv-prefill-thrash",
    title="A prompt is admitted when its first chunk fits, preempted when the rest does not, and begun again",
    spans=up_to(NO_FIX),
    releases="to 0.18.1; later with --no-scheduler-reserve-full-isl",
    needs="chunked prefill that reserves no room for the whole prompt, and long prompts in a small KV cache",
    conditions={"chunked_prefill": bool, "reserves_whole_prompt": lambda reserves: not reserves},
    triggers=_FULL_CACHE,
    fix="From vLLM 0.19.0, --scheduler-reserve-full-isl prevents it, and is the default.",
    fixed_in="0.19.0",
    workaround="Lower --max-num-seqs.",
    signs="The KV cache is full, preemptions rise, and hardly a token comes.",
    signatures=_ONLY_PREEMPTS,
    link=upstream(21809),
    basis=(Basis.READ, Basis.THREAD, Basis.INFERRED),
)

MAMBA_ALIGN = Bug(
    id="mamba-align-livelock",
    title="A full encoder cache cuts a chunk short, and Mamba's alignment rounds the rest down to nothing",
    spans=(Span((0, 15, 0), (0, 28, 0)),),
    releases="0.15.0 to 0.27.1",
    needs="a multimodal hybrid model with prefix caching, and several large images or videos in one prompt",
    conditions={"mamba": bool, "multimodal": bool, "aligns_mamba": bool},
    fix="vLLM 0.28.0 fixes it, though one report says otherwise.",
    fixed_in="0.28.0",
    workaround="Pass --no-enable-prefix-caching, or allow one item per prompt.",
    signs="No token and no error comes, while the engine goes on scheduling.",
    signatures=_NOTHING_RUNS,
    link=upstream(40707),
    basis=(Basis.READ, Basis.THREAD, Basis.INFERRED),
)

LOAD_OVERCOMMIT = Bug(
    id="kv-load-overcommit",
    title="Two KV loads leave too few blocks for either request to finish, and neither can be preempted",
    spans=up_to((0, 23, 0)),
    releases="to 0.22.1",
    needs="a KV connector that loads asynchronously, and a nearly full cache",
    conditions={"loads_kv": bool},
    triggers=_FULL_CACHE,
    fix="vLLM 0.23.0 fixes it.",
    fixed_in="0.23.0",
    workaround=_RARER,
    signs=_OF_LOADS,
    link=upstream(45388),
    basis=(Basis.READ, Basis.THREAD, Basis.INFERRED),
)

LOAD_DRAFT_BLOCKS = Bug(
    id="kv-load-draft-blocks",
    title="A finished KV load needs blocks for its draft tokens, which nobody reserved",
    spans=up_to((0, 31, 0)),
    releases="to 0.30.0",
    needs="a KV connector that loads asynchronously, speculation, and a nearly full cache",
    conditions={"loads_kv": bool, "spec_method": lambda method: method != "none"},
    triggers=_FULL_CACHE,
    fix="vLLM 0.31.0 fixes it.",
    fixed_in="0.31.0",
    workaround=_RARER,
    patch="Starts a load only if all loads in flight keep room for their draft tokens.",
    patch_is_local=True,
    patch_is_refused=lambda _, release: release < (0, 23, 0),
    signs=_OF_LOADS,
    link=upstream(57104),
    basis=(Basis.READ, Basis.RAN, Basis.INFERRED),
)

LOAD_STRANDED = Bug(
    id="kv-load-stranded",
    title="The scheduler stops at a request that does not fit, short of the finished load that holds the blocks",
    spans=up_to((0, 31, 0)),
    releases="to 0.30.0",
    needs="a KV connector that loads asynchronously, and a nearly full cache",
    conditions={"loads_kv": bool},
    triggers=_FULL_CACHE,
    fix="vLLM 0.31.0 fixes it.",
    fixed_in="0.31.0",
    workaround=f"{_RARER} --scheduling-policy priority makes it likelier.",
    signs=_OF_LOADS,
    link=upstream(45406),
    basis=(Basis.READ, Basis.THREAD, Basis.INFERRED),
)

DEFERRED_FREE = Bug(
    id="deferred-free-preemption",
    title="A preempted request frees its blocks only after its step, so preemption goes on through the queue",
    spans=(Span((0, 24, 0), (0, 30, 0)),),
    releases="0.24.0 to 0.29.0",
    needs="a KV consumer with async scheduling or PP, and a full cache",
    conditions={"kv_role": lambda role: role in ("kv_consumer", "kv_both"), "overlaps_steps": bool},
    triggers=_FULL_CACHE,
    fix="vLLM 0.30.0 fixes it.",
    fixed_in="0.30.0",
    workaround="Pass --no-async-scheduling, and use no PP.",
    signs="Preemptions come in bursts while the KV cache is full.",
    signatures=_ONLY_PREEMPTS,
    link=upstream(49674),
    basis=(Basis.READ, Basis.THREAD, Basis.READ),
)
