"""The config that a launch will have, as far as its options, its variables and its model's config.json decide it."""

import contextlib
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from stallscope.model.errors import InputError
from stallscope.model.snapshot import Config
from stallscope_probe.bugs import facts
from stallscope_probe.bugs.entry import NO_FIX, Release, release_of

MAX_RANKS = 4096
NUMERIC_VARIABLES = {
    *("VLLM_DP_SIZE", "VLLM_SERVER_DEV_MODE", "VLLM_USE_FLASHINFER_SAMPLER", "VLLM_USE_RAY_V2_EXECUTOR_BACKEND"),
    *("VLLM_USE_V1", "VLLM_USE_V2_MODEL_RUNNER"),
}
# Every variable on which a launch's known bugs depend.
VARIABLES = {*NUMERIC_VARIABLES, "VLLM_PLUGINS", "VLLM_TARGET_DEVICE", "STALLSCOPE_PATCHES", "STALLSCOPE_PROBE"}

_SIZES = ("tp", "pp", "dp", "pcp")
_DEFAULT_MODEL = "Qwen/Qwen3-0.6B"
_CHOICES = {
    "executor": ("mp", "ray", "uni", "external_launcher"),
    "kv_role": ("none", "kv_producer", "kv_consumer", "kv_both"),
    "eplb_communicator": (facts.DEFAULT, "torch_nccl", "torch_gloo", "torch_xccl", "pynccl", "nixl", "symm_mem"),
    "mamba_cache_mode": (facts.DEFAULT, "all", "align", "none"),
}
# Without its config.json, a model's name is taken as evidence for one fact only: these families have no Gated DeltaNet.
_OTHER_FAMILIES = re.compile(
    r"llama|mistral|mixtral|deepseek-(v[23]|r1|coder)|gpt-?oss|gpt2|gemma|qwen2|qwq|phi-?[34]|\bopt-\d|glm-?4|kimi-?k2"
    r"|granite|minimax-?m2|qwen3(-vl|-coder|-embedding|-reranker)?-\d"
)
_MAY_BE_GATED = re.compile(r"next|qwen-?3[._]\d|hybrid|delta")

ReadModel = Callable[[str], Mapping[str, Any] | None]
"""Gives the content of a model's config.json, if that is on disk."""


def of(
    options: Mapping[str, Any],
    variables: Mapping[str, str],
    version: str | None,
    read_model: ReadModel,
    *,
    is_dynamo: bool = False,
) -> tuple[Config, list[str]]:
    """Returns the config, and a sentence for each value that was not understood."""

    def option(path: str, default: object = None) -> Any:
        value: Any = options
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        return default if value is None else value

    found = {
        name: option(row.paths[0], option(row.paths[0].partition(".")[2], row.default))
        for name, row in facts.OPTIONS.items()
    }
    if found["dp"] == 1 and re.fullmatch(r"[1-9]\d{0,8}", variables.get("VLLM_DP_SIZE", "")):
        found["dp"] = int(variables["VLLM_DP_SIZE"])
    _check_given_sizes(found)
    release = release_of(version)
    found |= {**facts.of_variables(variables), **_model(options, read_model), "runner": _runner(variables, version)}
    found |= _drafter(options, found, read_model)
    found |= _kv_cache(options, found)
    found["gdn_backend"] = option("gdn_prefill_backend", option("additional_config.gdn_prefill_backend", facts.DEFAULT))
    found["executor"] = found["executor"] or _usual_executor(found, option("data_parallel_backend"), release)
    if found["prefix_caching"] is None and release and release < (0, 28, 0):
        found["prefix_caching"] = False  # for a hybrid model, and no known bug needs it on another
    if option("kv_offloading_size"):
        found |= {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    elif is_dynamo and found["kv_connector"] == "none" and option("connector") not in (["none"], ["null"]):
        found |= {"kv_connector": None, "kv_role": None}  # Dynamo may add one, depending on its release
    level = option("optimization_level", 2)
    is_compiled = not found["eager"] and level != 0
    found["fuses_all_reduce"] = is_compiled and option("compilation_config.pass_config.fuse_allreduce_rms", level != 1)
    found["autotunes"] = level != 0 if found["autotunes"] is None else found["autotunes"]
    if "+cpu" in (version or "") or variables.get("VLLM_TARGET_DEVICE") == "cpu":
        found["device"] = "cpu"
    unclear = [name for name, choices in _CHOICES.items() if found[name] not in (None, *choices)]
    doubts = [f"{str(found[name])[:80]!r} is not one of {', '.join(_CHOICES[name])}." for name in unclear]
    known = {name: value for name, value in found.items() if isinstance(value, int | str) and name not in unclear}
    return facts.derived(known, version), doubts


def _usual_executor(sizes: Mapping[str, Any], dp_backend: object, release: Release | None) -> str:
    """From 0.18, even replicas of one rank each have a worker process of their own."""
    counted = [size for size in _SIZES if size != "dp" or (release or NO_FIX) >= (0, 18, 0)]
    return "ray" if dp_backend == "ray" else "mp" if any(sizes[size] > 1 for size in counted) else "uni"


def _model(options: Mapping[str, Any], read_model: ReadModel) -> dict[str, bool]:
    name, limits = str(options.get("hf_config_path") or options.get("model") or _DEFAULT_MODEL), _media_limits(options)

    def limit_of(modality: str) -> int:
        return 0 if options.get("language_model_only") else limits.get(modality, 999)

    if model := read_model(name):
        overrides = options.get("hf_overrides")
        with contextlib.suppress(TypeError, AttributeError):
            return facts.of_model({**model, **(overrides if isinstance(overrides, dict) else {})}, limit_of)
    found = {"multimodal": False} if limit_of("image") + limit_of("video") + limits.get("audio", 0) <= 1 else {}
    family = name.lower().rstrip("/").rpartition("/")[2]
    if _OTHER_FAMILIES.search(family) and not _MAY_BE_GATED.search(name.lower()):
        found["gated_delta_net"] = False
    return found


def _media_limits(options: Mapping[str, Any]) -> dict[str, int]:
    """--limit-mm-per-prompt takes {"image": 1}, {"image": {"count": 1}} or, on older releases, image=1."""
    given = options.get("limit_mm_per_prompt")
    if not isinstance(given, dict):
        return {modality: int(count) for modality, count in re.findall(r"(\w{1,9})=(\d{1,9})", str(given))}
    counts = {modality: limit.get("count") if isinstance(limit, dict) else limit for modality, limit in given.items()}
    return {modality: count for modality, count in counts.items() if isinstance(count, int)}


def _check_given_sizes(found: Mapping[str, Any]) -> None:
    for name in _SIZES:
        if type(size := found[name]) is not int or size < 1:
            raise InputError(f"-{name} is {str(size)[:80]!r}. Give a number; a shell's variable must be expanded first")
    check_sizes(found)


def check_sizes(config: Config) -> None:
    if (ranks := math.prod(int(config.get(name, 1)) for name in _SIZES)) > MAX_RANKS:
        raise InputError(f"the parallel sizes make {ranks} ranks, and stallscope reads up to {MAX_RANKS}. Check them")


def _drafter(options: Mapping[str, Any], target: Mapping[str, Any], read_model: ReadModel) -> dict[str, object]:
    given = options.get("speculative_config")
    drafter = dict(given) if isinstance(given, Mapping) else {}
    flags = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
    flags |= {"speculative_model": "model", "num_speculative_tokens": "num_speculative_tokens"}  # V0
    flags |= {"speculative_draft_tensor_parallel_size": "draft_tensor_parallel_size"}
    drafter |= {key: options[flag] for flag, key in flags.items() if flag in options}
    if given and not drafter:  # it was not understood
        return {"spec_method": None, "dynamic_drafts": None}
    if not drafter:
        return {"spec_method": "none", "dynamic_drafts": False}
    name = str(drafter.get("model") or "")
    config = read_model(name) if name else None
    own = facts.of_model(config) if config else {} if name else target  # MTP's layers are the target's
    method = drafter.get("method") or method_by_name(f"{name} {(config or {}).get('model_type')}" if name else "mtp")
    has_layers = not str(method).startswith(("ngram", "suffix", "medusa"))
    return {
        "spec_method": method,
        "draft_moe": own.get("moe"),
        "full_attention_only": target.get("full_attention_only") and (not has_layers or own.get("full_attention_only")),
        "spec_tokens": drafter.get("num_speculative_tokens"),
        "draft_tp": drafter.get("draft_tensor_parallel_size"),
        "dynamic_drafts": bool(drafter.get("num_speculative_tokens_per_batch_size")),
    }


def method_by_name(drafter: str) -> str | None:
    return next((method for method in ("medusa", "eagle", "ngram", "mtp") if method in drafter.lower()), None)


def _kv_cache(options: Mapping[str, Any], found: Mapping[str, Any]) -> dict[str, object]:
    """The cache's size is known only if both the number and the size of its blocks are given."""
    blocks, size, limit = (options.get(name) for name in ("num_gpu_blocks_override", "block_size", "max_model_len"))
    if not (type(blocks) is int and type(size) is int and type(limit) is int and min(blocks, size, limit) > 0):
        return {}
    # Layers of several kinds each take blocks of their own, so more blocks than these may still be too few.
    is_tight = blocks <= math.ceil(limit / size) or (False if found.get("full_attention_only") else None)
    return {"max_model_len": limit, "kv_tokens": blocks * size, "kv_is_tight": is_tight}


def _runner(variables: Mapping[str, str], version: str | None) -> str | None:
    """Around a change of vLLM's default, the runner depends on the model and the features, and is not known."""
    release = release_of(version)
    if release is None:
        return None
    if release < (0, 11, 0) and variables.get("VLLM_USE_V1") in ("0", "1"):
        return f"v{variables['VLLM_USE_V1']}"
    if release >= (0, 34, 0):
        return "v2"
    if release >= (0, 12, 0) and variables.get("VLLM_USE_V2_MODEL_RUNNER") in ("0", "1"):
        return "v2" if variables["VLLM_USE_V2_MODEL_RUNNER"] == "1" else "v1"
    return "v0" if release < (0, 8, 0) else "v1" if (0, 11, 0) <= release < (0, 22, 0) else None
