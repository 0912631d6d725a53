"""Who a process is: its deployment's name, its rank, and the config that rules and known bugs depend on."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterable
from typing import Any

from stallscope_probe.bugs import facts
from stallscope_probe.hooks.vllm import releases

Config = dict[str, bool | int | str]

_FULL_ATTENTION = {"FullAttentionSpec", "MLAAttentionSpec", "TQFullAttentionSpec"}
# A drill aims its traffic at these.
_LIMITS = {
    "max_num_seqs": "scheduler_config.max_num_seqs",
    "max_num_batched_tokens": "scheduler_config.max_num_batched_tokens",
    "block_size": "cache_config.block_size",
    "vocab_size": "model_config.hf_text_config.vocab_size",
}


def first_of(owner: Any, paths: Iterable[str]) -> Any:
    for path in paths:
        value = owner
        for name in path.split("."):
            value = getattr(value, name, None)
        if value is not None:
            return value
    return None


def config_of(config: Any) -> Config:
    found = {name: first_of(config, option.paths) for name, option in facts.OPTIONS.items()}
    found |= {name: first_of(config, [path]) for name, path in _LIMITS.items()}
    return {name: _plain(value) for name, value in found.items() if value is not None}


def bug_facts_of(config: Any, scheduler: Any = None) -> Config:
    """The facts beyond `config_of` that known bugs depend on. Whatever cannot be read stays unknown."""
    found: Config = {name: option.unset for name, option in facts.OPTIONS.items() if option.unset is not None}
    found |= facts.of_variables(os.environ)
    with contextlib.suppress(Exception):
        found |= facts.of_model(config.model_config.hf_config.to_dict())
        if media := config.model_config.multimodal_config:
            found |= facts.of_model(config.model_config.hf_config.to_dict(), media.get_limit_per_prompt)
    with contextlib.suppress(Exception):
        found["draft_moe"] = facts.of_model(config.speculative_config.draft_model_config.hf_config.to_dict())["moe"]
    with contextlib.suppress(Exception):
        found["gdn_backend"] = str(config.additional_config.get("gdn_prefill_backend") or facts.DEFAULT)[:80]
    with contextlib.suppress(Exception):
        cache, sizes = scheduler.kv_cache_config, sys.modules[releases.KV_SIZES_MODULE]
        found["kv_tokens"] = int(cache.num_blocks // len(cache.kv_cache_groups) * scheduler.block_size)
        found["kv_is_tight"] = bool(sizes.get_max_concurrency_for_kv_cache_config(config, cache) <= 1)
        [group, *other_groups] = (group.kv_cache_spec for group in cache.kv_cache_groups)
        kinds = {type(layer).__name__ for layer in getattr(group, "kv_cache_specs", {"all": group}).values()}
        found["full_attention_only"] = not other_groups and kinds <= _FULL_ATTENTION
    given = config_of(config)
    return {name: value for name, value in found.items() if name not in given}


def worker_config(worker: Any) -> Any:
    return first_of(worker, ("scorer_worker.vllm_config", "scorer_worker", "vllm_config")) or worker


def runner_of(worker: Any) -> Any:
    return first_of(worker, releases.RUNNERS)


def worker_fields(worker: Any) -> Config:
    """The config of a worker that has its model runner."""
    modules = {kind.__module__ for kind in type(runner_of(worker)).__mro__}
    runner = "v0" if not hasattr(worker, releases.READY_V1) else "v2" if modules & releases.V2_RUNNERS else "v1"
    return {**config_of(worker_config(worker)), "runner": runner}


def _plain(value: object) -> bool | int | str:
    if isinstance(value, bool):
        return value
    return int(value) if isinstance(value, int) else str(getattr(value, "__name__", value))[:80]


def global_rank(rank: int, config: Config) -> int:
    """The external launcher numbers its ranks across replicas already."""
    if config.get("executor") == "external_launcher":
        return rank
    return int(config.get("dp_rank", 0)) * int(config.get("world_size", 1)) + rank


def deployment_name(config: Any) -> str:
    """`llama-8000`: the same after a restart, and different for two servers on one host."""
    if name := os.environ.get("STALLSCOPE_DEPLOYMENT"):
        return name[:100]
    model = first_of(config, ("model_config.served_model_name", "model_config.model")) or "vllm"
    name = os.path.basename(str(model[0] if isinstance(model, list) else model).rstrip("/"))[:80]
    return f"{name}-{port}" if (port := _port()) else name


def http_port() -> int | None:
    """Of a program that will serve HTTP, as far as its command line says."""
    # A config file may ask for gRPC too, and vLLM then imports that server.
    port = _port()
    is_grpc = any(name.startswith("vllm.") and name.endswith(".grpc_server") for name in list(sys.modules))
    is_http = _serves() and not is_grpc and {"--headless", "--grpc"}.isdisjoint(sys.argv)
    return int(port) if is_http and port.isdecimal() else None


def _serves() -> bool:
    return "serve" in sys.argv[1:2] or "api_server" in "".join(sys.argv[:1])


def _port() -> str:
    parser = argparse.ArgumentParser("vllm", add_help=False, allow_abbrev=False)
    parser.add_argument("--port", nargs="?")
    return str(parser.parse_known_args(sys.argv[1:])[0].port or "8000" * _serves())
