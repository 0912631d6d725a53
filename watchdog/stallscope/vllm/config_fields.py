"""vLLM's config, from its log or from its command line."""

import re

_SIZES = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size", "dp": "data_parallel_size"}
_GIVEN = r"""["']?\s*[=: ]\s*["']?"""
_NUMBERS = {
    **{short: re.compile(rf"(?:(?<![a-z]_){name}|\s-{short}){_GIVEN}(\d{{1,4}})") for short, name in _SIZES.items()},
    "spec_tokens": re.compile(rf"num_spec(?:ulative)?_tokens{_GIVEN}(\d{{1,4}})"),
    "draft_tp": re.compile(rf"draft_tensor_parallel_size{_GIVEN}(\d{{1,4}})"),
}
_WORDS = {
    "spec_method": re.compile(
        rf"(?:SpeculativeConfig\(|speculative_config{_GIVEN}\{{[^}}]{{0,500}}?)method{_GIVEN}(\w+)"
    ),
    "executor": re.compile(rf"distributed_executor_backend{_GIVEN}(mp|ray|uni|external_launcher)"),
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
    return found


def model_name(text: str) -> str | None:
    found = _MODEL.search(text)
    return found and "".join(filter(None, found.groups())).rstrip("/").rpartition("/")[2][:80]


def deployment_name(command: str) -> str | None:
    """As the probe would derive it."""
    served, port = (re.search(rf"--{flag}[= ](\S+)", command) for flag in ("served-model-name", "port"))
    model = served[1].rpartition("/")[2] if served else model_name(command)
    return model and f"{model}-{port[1] if port else 8000}"
