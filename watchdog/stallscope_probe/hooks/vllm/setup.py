"""Records how vLLM was set up, for a public bug report: its model, command line and variables.

A value is recorded only if it is on one of the lists here, so a secret or an address never leaves vLLM's process.
"""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from stallscope_probe.hooks.vllm.identity import first_of

HIDDEN = "REDACTED"
_MAX_ARGUMENTS = 200
_MAX_LENGTH = 1000

_NUMBER = re.compile(r"-?\d{1,12}(\.\d{1,12})?[kKmMgG]?|auto")
_WORD = re.compile(r"[\w+,^-]{1,60}", re.ASCII)
_OPTION = re.compile(r"--[a-z][a-z\d_-]{0,60}|-(tp|pp|dp|dpl|dpr|dpb|dpa|dpp|dcp|pcp|ep|asc|cc|sc|ac|q|n|r|O\d?)")

# Options, and keys in their JSON, by the kind of value that they may show.
_WITH_NUMBER = re.compile(
    r"tp|pp|dp|dpl|dpr|dcp|pcp|asc|n|r|O|level|mode|seed|nnodes|swap-space|(max|min|num)-.*"
    r"|.*-(size|sizes|size-local|len|count|rank|utilization|gb|bytes|threshold|interval|max|min|seconds)"
)
_WITH_WORD = re.compile(
    r"q|dpb|quantization|dtype|runner|task|convert|method|device|model-impl|kv-connector|kv-role|communicator"
    r"|.*-(backend|dtype|mode|format|policy|parser|strategy)|backend|mode|custom-ops"
)
_WITH_MODEL = re.compile(r"model|tokenizer|speculative-model")
_WITH_JSON = re.compile(
    r"cc|sc|ac|O|(compilation|speculative|attention|kernel|eplb|kv-transfer|weight-transfer|pass)-config"
)

# Variables. One that is named like a setting of these libraries may be shown if it only switches something on or off.
_SWITCH = re.compile(r"(VLLM|NCCL|TORCH|CUDA|GLOO|FLASHINFER|NVSHMEM)_[A-Z\d_]{1,60}=(?i:0|1|true|false)")
_WITH_VALUE = re.compile(
    r"(VLLM|NCCL|TORCH_NCCL)_[A-Z\d_]{0,40}(TIMEOUT(_S|_MS|_SEC|_SECONDS)?|NCHANNELS|CTAS|BUFFSIZE)=\d{1,12}"
    r"|(VLLM_[A-Z\d_]{1,40}_BACKEND|VLLM_WORKER_MULTIPROC_METHOD|VLLM_CPU_KVCACHE_SPACE|VLLM_CPU_OMP_THREADS_BIND"
    r"|NCCL_(ALGO|PROTO|DEBUG|NET|P2P_LEVEL|NET_GDR_LEVEL|NVLS_ENABLE|CROSS_NIC|LAUNCH_MODE)|OMP_NUM_THREADS"
    r"|CUDA_DEVICE_MAX_CONNECTIONS|CUDA_MODULE_LOADING|PYTORCH(_CUDA)?_ALLOC_CONF|STALLSCOPE_(PATCHES|PROBE))"
    r"=[\w,:^|-]{1,100}|CUDA_VISIBLE_DEVICES=[\d,]{1,100}"
)


def of(config: Any) -> dict[str, object]:
    """Whatever cannot be read is left out."""
    found: dict[str, object] = {}
    with contextlib.suppress(Exception):
        found["variables"] = variables(os.environ)
    with contextlib.suppress(Exception):
        found["command"] = command(sys.argv)
    with contextlib.suppress(Exception):
        found["model"] = model_name(config.model_config.model)
    with contextlib.suppress(Exception):
        found["architecture"] = _word(first_of(config, ["model_config.hf_config.architectures"])[0])
    return found


def library_versions() -> dict[str, str]:
    """The CUDA and NCCL that torch was built with. Asking for them does not initialise CUDA."""
    torch: Any = sys.modules.get("torch")
    found = {name: str(version) for name in ("cuda", "hip") if (version := first_of(torch, [f"version.{name}"]))}
    if found:
        with contextlib.suppress(Exception):
            found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    def is_safe(name: str, value: str) -> bool:
        is_credential = re.search(r"(KEY|TOKEN|SECRET|PASSWORD)(_|$)", name)
        return not is_credential and any(kind.fullmatch(f"{name}={value}") for kind in (_SWITCH, _WITH_VALUE))

    return {name: value for name, value in sorted(environment.items()) if is_safe(name, value)}


def command(argv: Sequence[str]) -> list[str]:
    """The command line of one of vLLM's own servers. Any other program's arguments could mean anything."""
    if list(argv[1:2]) == ["serve"] and re.search(r"(^|/)vllm(/|$)", argv[0]):
        return ["vllm", "serve", *_arguments(argv[2:_MAX_ARGUMENTS], option="model")]
    if module := re.search(r"vllm/entrypoints/(openai/)?api_server(?=\.py$)", argv[0]):
        return ["python", "-m", module[0].replace("/", "."), *_arguments(argv[1:_MAX_ARGUMENTS], option="")]
    return []


def model_name(model: str) -> str:
    """A public model's whole name, or else only the last part of its path or address."""
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)/snapshots/", model):
        return f"{cached[1]}/{cached[2]}"
    if re.fullmatch(r"\w[\w-]{0,60}/[\w.-]{1,100}", model) and not os.path.exists(model):
        return model
    last = urlsplit(model).path.rstrip("/").rpartition("/")[2]
    return last if re.fullmatch(r"[\w.+-]{1,100}", last) else HIDDEN


def _arguments(arguments: Sequence[str], option: str) -> Iterator[str]:
    """`option` is the one that the next value belongs to."""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        root, dot, key = name.partition(".")
        if not _OPTION.fullmatch(root):
            yield _value(option, argument)
            option = option if option.endswith("sizes") else ""
            continue
        option = _normal(root)
        if dot:  # such as --compilation-config.cudagraph_mode
            is_listed = _WITH_JSON.fullmatch(option) and re.fullmatch(r"[a-z_.-]{1,80}", key)
            name, option = (name, _normal(key.rpartition(".")[2])) if is_listed else (f"{root}.{HIDDEN}", "")
        yield f"{name}={_value(option, value)}" if equals else name
        option = "" if equals else option


def _value(option: str, value: str) -> str:
    if _WITH_NUMBER.fullmatch(option) and _NUMBER.fullmatch(value):
        return value
    if _WITH_MODEL.fullmatch(option):
        return model_name(value)
    if _WITH_JSON.fullmatch(option):
        with contextlib.suppress(ValueError):
            shown = json.dumps(_of_json(option, json.loads(value)))
            return shown if len(shown) <= _MAX_LENGTH else HIDDEN
    return _word(value) if _WITH_WORD.fullmatch(option) else HIDDEN


def _of_json(option: str, value: object) -> object:
    if isinstance(value, dict) and _WITH_JSON.fullmatch(option):
        return {key: _of_json(_normal(key), item) for key, item in value.items() if re.fullmatch(r"[a-z_]+", key)}
    if isinstance(value, list):
        return [_of_json(option, item) for item in value]
    if value is None or isinstance(value, bool):
        return value
    shown = HIDDEN if isinstance(value, dict) else _value(option, str(value))
    return value if shown == str(value) else shown


def _normal(option: str) -> str:
    return option.lstrip("-").replace("_", "-")


def _word(value: str) -> str:
    return value if _WORD.fullmatch(value) else HIDDEN
