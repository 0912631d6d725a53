"""Known bugs in FlashInfer and in the use of NCCL. None was reproduced here."""

from stallscope_probe.bugs.entry import NO_FIX, Basis, Bug, InFinding, Span, above_one, up_to, upstream

_ANY_STALL = ("startup_stalled", "rank_stalled", "device_stalled", "deadlock", "collective_mismatch")

TOPK_BARRIER = Bug(
    id="flashinfer-topk-barrier",
    title="One block of FlashInfer's top-k kernel resets a barrier that another still waits on",
    spans=(Span((0, 21, 0), (0, 26, 0)),),
    releases="0.21.0 to 0.25.1",
    needs="FlashInfer's sampler before 0.6.14, and requests with top-k; mostly on SM120 and SM121",
    conditions={"on_cuda": bool, "flashinfer_sampler": bool},
    triggers={"samples_top_k": bool},
    fix="vLLM 0.26.0 fixes it, with FlashInfer 0.6.14.",
    fixed_in="0.26.0",
    workaround="Set VLLM_USE_FLASHINFER_SAMPLER=0.",
    signs="The output waits for a GPU that is busy at low power. CUDA_LAUNCH_BLOCKING=1 shows the kernel.",
    signatures=(InFinding(verdicts=_ANY_STALL, in_stack=("RadixTopKMaskLogitsMultiCTA",)),),
    link=upstream(43885),
    basis=(Basis.READ, Basis.THREAD, Basis.READ),
)

FUSION_WORLD = Bug(
    id="allreduce-fusion-world",
    title="The fused all-reduce sets up its workspace with all ranks, and not with the TP group",
    spans=(Span((0, 22, 0), (0, 24, 0)),),
    releases="0.22.0 to 0.23.0",
    needs="TP above 1 beside DP (or PP, on 0.22), with the all-reduce fusion, on Hopper or Blackwell",
    conditions={"on_cuda": bool, "tp": above_one, "fuses_in_several_groups": bool},
    triggers={"has_hopper_or_later": bool},
    fix="vLLM 0.24.0 fixes it.",
    fixed_in="0.24.0",
    workaround="Pass -cc.pass_config.fuse_allreduce_rms=false. Some models use the fused operation even so.",
    signs="Warm-up never ends, with workers in create_allreduce_fusion_workspace.",
    signatures=(InFinding(verdicts=_ANY_STALL, in_stack=("create_allreduce_fusion_workspace",)),),
    link=upstream(45917),
    basis=(Basis.READ, Basis.INFERRED, Basis.THREAD),
)

AUTOTUNE_CACHE = Bug(
    id="flashinfer-autotune-cache",
    title="On a restart only rank 0 finds its tuning in the cache, and skips all-reduces that the others make",
    spans=(Span((0, 27, 0), (0, 32, 0)),),
    releases="0.27.0 to 0.31.0",
    needs="FlashInfer's MoE kernels on several ranks, autotuning, and a cache that outlasts the start",
    conditions={"on_cuda": bool, "moe": bool, "all_ranks": above_one, "autotunes": bool},
    triggers={"keeps_tuning_cache": bool},
    fix="vLLM 0.32.0 fixes it.",
    fixed_in="0.32.0",
    workaround=(
        "Delete $VLLM_CACHE_ROOT/flashinfer_autotune_cache before each start, or pass --no-enable-flashinfer-autotune."
    ),
    patch="Leaves the cache unread, so that every start takes the time to tune anew.",
    patch_is_optional=True,
    patch_is_local=True,
    hangs_a_restart=True,
    signs="Rank 0 logs a cache hit, and the others stay at the start of tuning, in _profile_single_kernel.",
    signatures=(InFinding(verdicts=_ANY_STALL, in_stack=("_profile_single_kernel",)),),
    link=upstream(57423),
    basis=(Basis.READ, Basis.THREAD, Basis.THREAD),
)

GDN_PREFILL = Bug(
    id="flashinfer-gdn-prefill",
    title="FlashInfer's Gated DeltaNet prefill stalls in its build under TP, or hangs on the GPU under load",
    spans=(Span((0, 17, 0), (0, 25, 1)), Span((0, 25, 1), NO_FIX, is_examined=False)),
    releases="0.17.0 to at least 0.25.0",
    needs="a Gated DeltaNet model, such as Qwen3-Next or Qwen3.5, on Hopper or later",
    conditions={"on_cuda": bool, "gated_delta_net": bool, "gdn_backend": lambda backend: backend != "triton"},
    triggers={"has_hopper_or_later": bool},
    fix="No release is known to fix all of it.",
    workaround="Pass --gdn-prefill-backend triton (from 0.18.0).",
    signs="Notices in start-up while one rank compiles; or a wait for the GPU after minutes or hours.",
    signatures=(InFinding(verdicts=_ANY_STALL, in_stack=("flashinfer/gdn",)),),
    link=upstream(41865),
    basis=(Basis.THREAD, Basis.THREAD, Basis.READ),
)

ASYNC_EPLB = Bug(
    id="async-eplb-nccl",
    title="The rebalancing thread's NCCL kernels and the step's start in different orders on different ranks",
    spans=up_to((0, 24, 0)),
    releases="to 0.23.0",
    needs="asynchronous EPLB over NCCL",
    conditions={"eplb": bool, "eplb_is_async": bool, "eplb_uses_nccl": bool},
    fix="vLLM 0.24.0 refuses the pair.",
    fixed_in="0.24.0",
    workaround="Pass --eplb-config.use_async false.",
    signs="During a rearrangement, the EPLB thread is in a transfer and the main thread in the MoE exchange.",
    link=upstream(32860),
    basis=(Basis.READ, Basis.INFERRED, Basis.READ),
)
