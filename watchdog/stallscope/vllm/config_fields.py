"""vLLM's config, from its log or from its command line."""

import re

from stallscope.vllm import launch_config
from stallscope_probe.bugs import facts

_GIVEN = r"""["']?\s{0,16}[=: ]\s{0,16}["']?"""
_NUMBERS = {
    **{
        short: re.compile(rf"(?:(?<![a-z]_){name}|\s-{short}){_GIVEN}(\d{{1,4}})")
        for short, name in launch_config.SIZES.items()
    },
    "spec_tokens": re.compile(rf"num_spec(?:ulative)?_tokens{_GIVEN}(\d{{1,4}})"),
    "draft_tp": re.compile(rf"draft_tensor_parallel_size{_GIVEN}(\d{{1,4}})"),
}
_WORDS = {
    "spec_method": re.compile(
        rf"(?:SpeculativeConfig\(|speculative_config{_GIVEN}\{{[^}}]{{0,500}}?)method{_GIVEN}(\w+)"
    ),
    "executor": re.compile(rf"distributed_executor_backend{_GIVEN}(mp|ray|uni|external_launcher)"),
    "device": re.compile(r"device_config=(\w{1,20})"),
    "kv_connector": re.compile(rf"kv_connector{_GIVEN}(\w{{1,80}})"),
    "kv_role": re.compile(rf"kv_role{_GIVEN}(kv_\w{{1,20}})"),
}
_SWITCHES = {"prefix_caching": "enable_prefix_caching", "sleep_mode": "enable_sleep_mode", "eplb": "enable_eplb"}
_SWITCHES |= {"chunked_prefill": "enable_chunked_prefill", "fuses_all_reduce": "fuse_allreduce_rms"}
_SWITCHES |= {"autotunes": "enable_flashinfer_autotune", "reserve_full_isl": "scheduler_reserve_full_isl"}
_DRAFTER = re.compile(r"specula\w{0,40}[^\n]{0,300}|^\W{0,40}method\W{1,8}\w{1,40}")
# An option that vLLM's line of non-default arguments leaves out has these.
_UNLESS_GIVEN: dict[str, bool | int | str] = {
    "kv_connector": "none",
    "kv_role": "none",
    "eplb": False,
    "reserve_full_isl": facts.DEFAULT,
}
_MODEL = re.compile(r"""with config: +model=["']([^"']{1,300})|vllm +serve +([^\s-]\S{0,300})|--model[= ](\S{1,300})""")


def fields(text: str) -> dict[str, bool | int | str]:
    # Flags are spelt with hyphens, and fields with underscores.
    text = re.sub(r"--[\w-]+", lambda flag: " " + flag[0][2:].replace("-", "_"), text)
    found: dict[str, bool | int | str] = {}
    found.update({name: max(1, int(match[1])) for name, each in _NUMBERS.items() if (match := each.search(text))})
    found.update({name: match[1] for name, each in _WORDS.items() if (match := each.search(text))})
    if "speculative_config=None" in text:
        found["spec_method"] = "none"
    switches = {name: re.search(rf"{field}{_GIVEN}(True|False)", text) for name, field in _SWITCHES.items()}
    found.update({name: match[1] == "True" for name, match in switches.items() if match})
    return {**_UNLESS_GIVEN, **found} if "non-default args" in text else found


def quoted_fields(text: str) -> dict[str, bool | int | str]:
    """From a script or a command, in which a drafter may be known only by its name."""
    drafter = _DRAFTER.search(text)
    method = drafter and launch_config.method_by_name(drafter[0])
    return {**({"spec_method": method} if method else {}), **fields(text)}


def model_name(text: str) -> str | None:
    found = _MODEL.search(text)
    return found and "".join(filter(None, found.groups())).rstrip("/").rpartition("/")[2][:80]


def deployment_name(command: str) -> str | None:
    """As the probe would derive it."""
    served, port = (re.search(rf"--{flag}[= ](\S+)", command) for flag in ("served-model-name", "port"))
    model = served[1].rpartition("/")[2] if served else model_name(command)
    return model and f"{model}-{port[1] if port else 8000}"
