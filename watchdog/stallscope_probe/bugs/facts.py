"""The facts that rules and known bugs depend on. The probe, a command line and a log each give some of them.

A fact that is left out of a config is not known. `DEFAULT` means that nobody set an option, so the release decides.
"""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from stallscope_probe.bugs.entry import Config, release_of

DEFAULT = "default"


class Option:
    """One of vLLM's options.

    `paths` lead to it from a VllmConfig, and the first that exists counts. Its flag is the first path, with or without
    the first part. `unset` is its value where vLLM holds none, and `default` is its value in a launch without the
    flag. `logged` finds it in a log: a pattern in which `=` stands for whatever may separate a name from its value.
    """

    def __init__(self, *paths: str, unset: bool | str | None = None, default: object = None, logged: str = "") -> None:
        self.paths, self.unset, self.default, self.logged = paths, unset, unset if default is None else default, logged


def _size_option(name: str, short: str) -> Option:
    return Option(f"parallel_config.{name}", default=1, logged=rf"(?:(?<![a-z]_){name}|\s-{short})=(\d{{1,4}})")


def _switch(path: str, **values: Any) -> Option:
    return Option(path, logged=f"{path.rpartition('.')[2]}=(True|False)", **values)


OPTIONS = {
    "tp": _size_option("tensor_parallel_size", "tp"),
    "pp": _size_option("pipeline_parallel_size", "pp"),
    "dp": _size_option("data_parallel_size", "dp"),
    "pcp": Option("parallel_config.prefill_context_parallel_size", default=1),
    # Replicas of a dense model are each told that they are rank 0, from 0.14.
    "dp_rank": Option("parallel_config.data_parallel_index", "parallel_config.data_parallel_rank"),
    "world_size": Option("parallel_config.world_size"),
    "executor": Option(
        "parallel_config.distributed_executor_backend", logged="executor_backend=(mp|ray|uni|external_launcher)"
    ),
    "fault_tolerance": Option("parallel_config.enable_fault_tolerance", default=False),
    "elastic_ep": Option("parallel_config.enable_elastic_ep", default=False),
    "expert_parallel": Option("parallel_config.enable_expert_parallel"),
    "all2all_backend": Option("parallel_config.all2all_backend"),
    "micro_batches": Option("parallel_config.use_ubatching", "parallel_config.enable_dbo"),
    "async_tp": Option(
        "compilation_config.pass_config.fuse_gemm_comms", "compilation_config.pass_config.enable_async_tp"
    ),
    "async_scheduling": Option("scheduler_config.async_scheduling", default=DEFAULT),
    "eager": Option("model_config.enforce_eager"),
    "compile_mode": Option("compilation_config.mode", "compilation_config.level"),
    "max_model_len": Option("model_config.max_model_len"),
    "kv_connector": Option("kv_transfer_config.kv_connector", unset="none", logged=r"kv_connector=(\w{1,80})"),
    "kv_role": Option("kv_transfer_config.kv_role", unset="none", logged=r"kv_role=(kv_\w{1,20})"),
    "spec_method": Option(
        "speculative_config.method",
        "speculative_config.draft_model_config.hf_config.model_type",
        unset="none",
        logged=r"(?:SpeculativeConfig\(|speculative_config=\{[^}]{0,500}?)method=(\w+)",
    ),
    "spec_tokens": Option("speculative_config.num_speculative_tokens", logged=r"num_spec(?:ulative)?_tokens=(\d{1,4})"),
    "draft_tp": Option(
        "speculative_config.draft_parallel_config.tensor_parallel_size", logged=r"draft_tensor_parallel_size=(\d{1,4})"
    ),
    "draft_max_model_len": Option("speculative_config.draft_model_config.max_model_len"),
    "draft_eager": Option("speculative_config.enforce_eager"),
    "drafts_in_parallel": Option("speculative_config.parallel_drafting"),
    "draft_tree": Option("speculative_config.speculative_token_tree"),
    "dynamic_drafts": Option("speculative_config.num_speculative_tokens_per_batch_size", unset=False),
    "device": Option("device_config.device_type", logged=r"device_config=(\w{1,20})"),
    "sleep_mode": _switch("model_config.enable_sleep_mode", default=False),
    "weight_transfer": Option("weight_transfer_config.backend", default=False),
    "chunked_prefill": _switch("scheduler_config.enable_chunked_prefill", default=True),
    "reserve_full_isl": _switch("scheduler_config.scheduler_reserve_full_isl", unset=DEFAULT),
    "prefix_caching": _switch("cache_config.enable_prefix_caching"),
    "mamba_cache_mode": Option("cache_config.mamba_cache_mode", default=DEFAULT),
    "fuses_all_reduce": _switch("compilation_config.pass_config.fuse_allreduce_rms"),
    "autotunes": _switch("kernel_config.enable_flashinfer_autotune"),
    "eplb": _switch("parallel_config.enable_eplb", unset=False),
    "eplb_async": Option("parallel_config.eplb_config.use_async", default=DEFAULT),
    "eplb_communicator": Option("parallel_config.eplb_config.communicator", unset=DEFAULT),
}

# Any other KV connector may load asynchronously, and MultiConnector may wrap one that does.
_NEVER_LOADS_ASYNCHRONOUSLY = (
    *("none", "DecodeBenchConnector", "ExampleConnector", "ExampleHiddenStatesConnector"),
    *("HiSparseConnector", "LMCacheConnectorV1", "P2pNcclConnector", "SharedStorageConnector"),
)
_MODALITIES = {
    "image": ("vision_config", "thinker_config"),
    "video": ("video_token_id", "video_token_index", "video_context_token", "thinker_config"),
    "audio": ("audio_config", "sound_config", "thinker_config"),
}
_OTHER_LAYERS = (
    *("attention_chunk_size", "attn_type_list", "conv_kernel", "hybrid_override_pattern", "is_encoder_decoder"),
    *("linear_attn_config", "full_attn_idxs", "layer_group_size"),
)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def of_model(model: Mapping[str, Any], limit_of: Callable[[str], int] = lambda modality: 999) -> dict[str, bool]:
    """The facts in a model's config.json. `limit_of` gives how many items of a modality one prompt may hold."""
    nested = (model.get(key) for key in ("text_config", "llm_config"))
    text = {**model, **next((part for part in nested if isinstance(part, dict)), {})}
    layers = str(text.get("layer_types") or text.get("layers_block_type") or "")
    has_pattern = text.get("sliding_window") and text.get("sliding_window_pattern")
    is_gated = bool(text.get("linear_num_value_heads"))
    has_mamba = any(key.startswith("mamba_") for key in text) or "mamba" in layers or "linear_attention" in layers
    has_window = bool(text.get("sliding_window")) and text.get("use_sliding_window") is not False
    other_layers = has_window or has_mamba or is_gated or any(text.get(key) for key in _OTHER_LAYERS)
    modalities = [modality for modality, keys in _MODALITIES.items() if any(model.get(key) for key in keys)]
    return {
        "full_attention_only": not other_layers and set(re.findall(r"\w+", layers)) <= {"full_attention"},
        "moe": any(text.get(key) for key in _EXPERT_COUNTS) or "moe" in str(text.get("model_type")),
        "sliding_window": bool(has_pattern) or ("sliding_attention" in layers and "full_attention" in layers),
        "mamba": has_mamba or is_gated,
        "multimodal": sum(map(limit_of, modalities)) > 1,  # one prompt may hold several images, videos or sounds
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
    """The output rank is the first rank of the last stage. The engine waits for its replies alone."""
    size = int(config.get("world_size") or int(config.get("tp", 1)) * int(config.get("pp", 1)))
    return rank % size == size - size // int(config.get("pp", 1))


def groups_may_change(config: Config) -> bool:
    """True if ranks may join or leave while vLLM serves."""
    return bool(config.get("elastic_ep") or config.get("fault_tolerance"))


def _is_on(config: Mapping[str, Any], name: str, default_from: int) -> Any:
    return config["minor"] >= default_from if config[name] == DEFAULT else config[name]


def _size(config: Mapping[str, Any], name: str) -> Any:
    """A config that has TP leaves the other sizes out when they are 1."""
    return config[name] if name in config else config["tp"] and 1


def _replays_moe_drafter(config: Mapping[str, Any]) -> Any:
    """True if a drafter with one speculative token replays CUDA graphs that hold collectives."""
    has_graphs = (config["minor"], config["micro"]) >= (11, 1) and not (
        config.get("eager") or config.get("draft_eager")
    )
    return config["spec_tokens"] == 1 and has_graphs and config["draft_moe"]


class Fact(NamedTuple):
    source: str
    """What somebody would have to know, for a message that lists what is not known."""
    derive: Callable[[Mapping[str, Any]], Any] | None = None
    """Works the fact out from those above it. If it looks up one that is not known, neither is this one."""


# The facts that are no option of vLLM's.
FACTS = {
    **dict.fromkeys(of_model({}), Fact("the model's config.json")),
    "minor": Fact("the release"),
    "micro": Fact("the release"),
    "draft_moe": Fact("the drafter's config.json"),
    "drafts_unevenly": Fact("the drafter", lambda c: c.get("spec_tokens", 0) > 1 or _replays_moe_drafter(c)),
    "runner": Fact("the model runner"),
    "ranks": Fact("the parallel sizes", lambda c: c["tp"] * _size(c, "pp") * _size(c, "pcp")),
    "all_ranks": Fact("the parallel sizes", lambda c: c["ranks"] * _size(c, "dp")),
    "draft_tp": Fact("the parallel sizes", lambda c: c.get("draft_tp") or c["tp"]),
    "uses_ray_graph": Fact(
        "the executor",
        lambda c: c["executor"] == "ray" and c["minor"] < 33 and (c["minor"] < 20 or not _is_on(c, "ray_v2", 21)),
    ),
    "uses_queues": Fact("the executor", lambda c: c["executor"] in ("mp", "ray") and not c["uses_ray_graph"]),
    "is_paused": Fact(
        "whether a caller pauses vLLM", lambda c: any(map(c.get, ("sleep_mode", "dev_mode", "weight_transfer"))) or None
    ),
    "kv_is_tight": Fact("the size of the KV cache"),
    "kv_is_below_limit": Fact("the size of the KV cache", lambda c: c["kv_tokens"] < c["max_model_len"]),
    "kv_fills_up": Fact("the traffic"),
    "samples_top_k": Fact("the traffic"),
    "reserves_whole_prompt": Fact("its options", lambda c: c["minor"] >= 19 and _is_on(c, "reserve_full_isl", 19)),
    "overlaps_steps": Fact("its options", lambda c: c.get("pp", 1) > 1 or _is_on(c, "async_scheduling", 14)),
    "aligns_mamba": Fact(
        "whether prefix caching is on", lambda c: c["prefix_caching"] and c["mamba_cache_mode"] in ("align", DEFAULT)
    ),
    "loads_kv": Fact("the KV connector", lambda c: c["kv_connector"] not in _NEVER_LOADS_ASYNCHRONOUSLY),
    "on_cuda": Fact("the GPU", lambda c: c["device"] == "cuda"),
    "has_hopper_or_later": Fact("the GPU"),
    "gdn_backend": Fact("its options"),
    "keeps_tuning_cache": Fact("whether FlashInfer's MoE tuning is cached"),
    "uses_flashinfer_sampler": Fact("its options", lambda c: _is_on(c, "flashinfer_sampler", 21)),
    "fuses_in_several_groups": Fact(
        "its options",
        lambda c: (
            (_size(c, "dp") > 1 or (_size(c, "pp") > 1 and c["minor"] < 23)) and _is_on(c, "fuses_all_reduce", 22)
        ),
    ),
    "eplb_is_async": Fact("its options", lambda c: _is_on(c, "eplb_async", 23)),
    "eplb_uses_nccl": Fact(
        "its options",
        lambda c: (
            c["minor"] < 20 or c["elastic_ep"]
            if c["eplb_communicator"] == DEFAULT
            else c["eplb_communicator"] in ("torch_nccl", "pynccl")
        ),
    ),
}


def source_of(name: str) -> str:
    return FACTS[name].source if name in FACTS else "its options"


def derived(config: Config, version: str | None) -> Config:
    """The config, with every fact that follows from it on this release."""
    release = release_of(version)
    found = {**config, "minor": release[1], "micro": release[2]} if release else dict(config)
    for name, fact in FACTS.items():
        with contextlib.suppress(KeyError, TypeError):  # a journal may hold anything
            if fact.derive and (value := fact.derive(found)) is not None:
                found[name] = value
    return found
