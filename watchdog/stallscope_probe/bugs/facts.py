"""The facts that bugs depend on, from a config that a probe, a command line or a log gave.

A fact that is left out is not known. `DEFAULT` says that nobody set it, so the release decides.
"""

from collections.abc import Mapping
from typing import Any

from stallscope_probe.bugs.entry import Config, release_of

DEFAULT = "default"

UNKNOWNS = {
    **dict.fromkeys(("tp", "dp", "ranks", "all_ranks", "draft_tp"), "the parallel sizes"),
    **dict.fromkeys(("executor", "uses_queues", "uses_ray_graph"), "the executor"),
    **dict.fromkeys(("spec_method", "spec_tokens", "dynamic_drafts"), "the drafter"),
    **dict.fromkeys(("moe", "sliding_window", "mamba", "multimodal", "gated_delta_net"), "the model's config.json"),
    **dict.fromkeys(("kv_is_tight", "kv_is_below_limit"), "the size of the KV cache"),
    **dict.fromkeys(("on_cuda", "has_hopper_or_later"), "the GPU"),
    **dict.fromkeys(("loads_kv", "kv_role"), "the KV connector"),
    **dict.fromkeys(("kv_fills_up", "samples_top_k"), "the traffic"),
    "is_paused": "whether a caller pauses it",
    "keeps_tuning_cache": "whether FlashInfer's MoE tuning is cached",
    "aligns_mamba": "whether prefix caching is on",
}
"""For people: what would have to be known. Any other fact is an option."""

_ASYNC_CONNECTORS = ("nixl", "mooncake", "offloading")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def of_model(model: Mapping[str, Any]) -> dict[str, bool]:
    """From the content of its config.json."""
    nested = (model.get(key) for key in ("text_config", "llm_config"))
    text = {**model, **next((each for each in nested if isinstance(each, dict)), {})}
    layers = str(text.get("layer_types") or text.get("layers_block_type") or "")
    has_pattern = text.get("sliding_window") and text.get("sliding_window_pattern")
    is_gated = bool(text.get("linear_num_value_heads"))
    has_mamba = any(key.startswith("mamba_") for key in text) or "mamba" in layers or "linear_attention" in layers
    return {
        "moe": any(text.get(key) for key in _EXPERT_COUNTS) or "moe" in str(text.get("model_type")),
        "sliding_window": bool(has_pattern) or ("sliding_attention" in layers and "full_attention" in layers),
        "mamba": has_mamba or is_gated,
        "multimodal": any(model.get(key) for key in ("vision_config", "audio_config", "thinker_config")),
        "gated_delta_net": is_gated,
    }


def of_variables(variables: Mapping[str, str]) -> dict[str, bool | str]:
    def switch(name: str) -> bool | str:
        return variables[name].strip() not in ("0", "") if name in variables else DEFAULT

    return {
        "ray_v2": switch("VLLM_USE_RAY_V2_EXECUTOR_BACKEND"),
        "flashinfer_sampler": switch("VLLM_USE_FLASHINFER_SAMPLER"),
        "dev_mode": switch("VLLM_SERVER_DEV_MODE") is True,
    }


def is_output_rank(rank: int, config: Config) -> bool:
    """The first rank of the last stage, whose replies the engine waits for."""
    size = int(config.get("world_size") or int(config.get("tp", 1)) * int(config.get("pp", 1)))
    return rank % size == size - size // int(config.get("pp", 1))


def groups_may_change(config: Config) -> bool:
    """Ranks may join or leave while it serves."""
    return bool(config.get("elastic_ep") or config.get("fault_tolerance"))


def derived(config: Config, version: str | None) -> Config:
    """The config, with what follows from it on this release."""
    release = release_of(version)

    def since(minor: int) -> bool | None:
        return None if release is None else release >= (0, minor, 0)

    def option(name: str, default_from: int) -> bool | None:
        value = config.get(name)
        return since(default_from) if value == DEFAULT else None if value is None else bool(value)

    def size(name: str) -> int | None:
        return value if isinstance(value := config.get(name, 1 if "tp" in config else None), int) else None

    def among(name: str, *values: object) -> bool | None:
        return config[name] in values if name in config else None

    tp, pp, dp = size("tp"), size("pp"), size("dp")
    has_stages, has_replicas = (None if each is None else each > 1 for each in (pp, dp))
    on_ray, ray_v2 = among("executor", "ray"), _any(since(33), _all(since(20), option("ray_v2", 21)))
    tokens, limit, connector = config.get("kv_tokens"), config.get("max_model_len"), config.get("kv_connector")
    loads_kv = any(name in str(connector).lower() for name in _ASYNC_CONNECTORS)
    is_nccl_by_default = _all(among("eplb_communicator", DEFAULT), _any(_not(since(20)), among("elastic_ep", True)))
    found = {
        "ranks": tp and pp and tp * pp,
        "all_ranks": tp and pp and dp and tp * pp * dp,
        "draft_tp": config.get("draft_tp", tp),
        "uses_queues": _any(among("executor", "mp"), _all(on_ray, ray_v2)),
        "uses_ray_graph": _all(on_ray, _not(ray_v2)),
        "is_paused": any(config.get(hint) for hint in ("sleep_mode", "dev_mode", "weight_transfer")) or None,
        "kv_is_below_limit": tokens < limit if isinstance(tokens, int) and isinstance(limit, int) else None,
        "reserves_whole_prompt": _all(since(19), option("reserve_full_isl", 19)),
        "aligns_mamba": _all(among("prefix_caching", True), among("mamba_cache_mode", "align", DEFAULT)),
        "loads_kv": False if connector == "none" else loads_kv or None,
        "overlaps_steps": _any(option("async_scheduling", 14), has_stages),
        "on_cuda": among("device", "cuda"),
        "flashinfer_sampler": option("flashinfer_sampler", 21),
        "fuses_in_several_groups": _all(
            option("fuses_all_reduce", 22), _any(has_replicas, _all(has_stages, _not(since(23))))
        ),
        "eplb_is_async": option("eplb_async", 23),
        "eplb_uses_nccl": _any(among("eplb_communicator", "torch_nccl", "pynccl"), is_nccl_by_default),
    }
    known = {name: value for name, value in config.items() if name not in found}
    return known | {name: value for name, value in found.items() if value is not None}


# In these three, None is "not known".
def _any(*values: bool | None) -> bool | None:
    return True if True in values else None if None in values else False


def _all(*values: bool | None) -> bool | None:
    return False if False in values else None if None in values else True


def _not(value: bool | None) -> bool | None:
    return None if value is None else not value
