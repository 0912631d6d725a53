"""The config that a launch will have, as far as its options, its variables and its model's config.json decide it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from stallscope.model.errors import InputError
from stallscope.model.snapshot import Config
from stallscope_probe.bugs import facts
from stallscope_probe.bugs.entry import release_of

MAX_RANKS = 4096
KNOWN_OPTIONS = {part for option in facts.OPTIONS.values() for part in option.paths[0].split(".")[:2]}
_SIZES = ("tp", "pp", "dp")

ReadModel = Callable[[str], Mapping[str, Any] | None]
"""Gives the content of a model's config.json, if that is on disk."""


def of(options: Mapping[str, Any], variables: Mapping[str, str], version: str | None, read_model: ReadModel) -> Config:
    def option(path: str, default: object = None) -> Any:
        value: Any = options
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        return default if value is None else value

    found = {
        name: option(row.paths[0], option(row.paths[0].partition(".")[2], row.default))
        for name, row in facts.OPTIONS.items()
    }
    _check_given_sizes(found)
    model = read_model(str(options["model"]))
    found |= {**facts.of_variables(variables), **(facts.of_model(model) if model else {})}
    found |= {**_drafter(options, read_model), **_kv_cache(options), "runner": _runner(variables, version)}
    found["gdn_backend"] = option("gdn_prefill_backend", facts.DEFAULT)
    usual = "ray" if option("data_parallel_backend") == "ray" else "mp" if found["tp"] * found["pp"] > 1 else "uni"
    found["executor"] = option("distributed_executor_backend", usual)
    if option("kv_offloading_size"):
        found |= {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    level = option("optimization_level", 2)
    is_compiled = not option("enforce_eager") and level != 0
    found["fuses_all_reduce"] = is_compiled and option("compilation_config.pass_config.fuse_allreduce_rms", level != 1)
    found["autotunes"] = option(
        "enable_flashinfer_autotune", option("kernel_config.enable_flashinfer_autotune", level != 0)
    )
    if "+cpu" in (version or "") or variables.get("VLLM_TARGET_DEVICE") == "cpu":
        found["device"] = "cpu"
    return facts.derived({name: value for name, value in found.items() if isinstance(value, int | str)}, version)


def _check_given_sizes(found: Mapping[str, Any]) -> None:
    for name in _SIZES:
        if type(size := found[name]) is not int or size < 1:
            raise InputError(f"-{name} is {str(size)[:80]!r}. Give a number; a shell's variable must be expanded first")
    check_sizes(found)


def check_sizes(config: Config) -> None:
    if (ranks := math.prod(int(config.get(name, 1)) for name in (*_SIZES, "pcp"))) > MAX_RANKS:
        raise InputError(f"the parallel sizes make {ranks} ranks, and stallscope reads up to {MAX_RANKS}. Check them")


def _drafter(options: Mapping[str, Any], read_model: ReadModel) -> dict[str, object]:
    given = options.get("speculative_config")
    drafter = dict(given) if isinstance(given, Mapping) else {}
    flags = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
    flags |= {"speculative_model": "model", "num_speculative_tokens": "num_speculative_tokens"}  # V0
    flags |= {"speculative_draft_tensor_parallel_size": "draft_tensor_parallel_size"}
    drafter |= {key: options[flag] for flag, key in flags.items() if flag in options}
    if not drafter:
        return {"spec_method": "none", "dynamic_drafts": False}
    model = str(drafter.get("model", ""))
    kind = f"{model} {(read_model(model) or {}).get('model_type') if model else 'mtp'}".lower()
    return {
        "spec_method": drafter.get("method") or method_by_name(kind),
        "spec_tokens": drafter.get("num_speculative_tokens"),
        "draft_tp": drafter.get("draft_tensor_parallel_size"),
        "dynamic_drafts": bool(drafter.get("num_speculative_tokens_per_batch_size")),
    }


def method_by_name(drafter: str) -> str | None:
    return next((method for method in ("medusa", "eagle", "ngram", "mtp") if method in drafter.lower()), None)


def _kv_cache(options: Mapping[str, Any]) -> dict[str, object]:
    """Its size is known only if both the number and the size of its blocks are given."""
    blocks, size, limit = (options.get(name) for name in ("num_gpu_blocks_override", "block_size", "max_model_len"))
    if not all(type(each) is int and each > 0 for each in (blocks, size, limit)):
        return {}
    assert blocks and size and limit
    return {"max_model_len": limit, "kv_tokens": blocks * size, "kv_is_tight": blocks <= math.ceil(limit / size)}


def _runner(variables: Mapping[str, str], version: str | None) -> str | None:
    """Around a change of the default, it depends on the model and the features."""
    release = release_of(version)
    if release is None:
        return None
    if release < (0, 11, 0) and variables.get("VLLM_USE_V1") in ("0", "1"):
        return f"v{variables['VLLM_USE_V1']}"
    if release >= (0, 12, 0) and variables.get("VLLM_USE_V2_MODEL_RUNNER") in ("0", "1"):
        return "v2" if variables["VLLM_USE_V2_MODEL_RUNNER"] == "1" else "v1"
    return "v0" if release < (0, 8, 0) else "v1" if (0, 11, 0) <= release < (0, 15, 0) else None
