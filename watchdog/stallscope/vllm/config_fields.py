"""vLLM's config, from its log or from its command line."""

import re

from stallscope.vllm import launch_config
from stallscope_probe.bugs import facts

_GIVEN = r"""["']?\s{0,16}[=: ]\s{0,16}["']?"""
_LOGGED = {name: re.compile(row.logged.replace("=", _GIVEN)) for name, row in facts.OPTIONS.items() if row.logged}
_DRAFTER = re.compile(r"specula\w{0,40}[^\n]{0,300}|^\W{0,40}method\W{1,8}\w{1,40}")
# vLLM's line of non-default arguments leaves out what is unset. A drafter, though, may be given without its method.
_UNSET = {name: unset for name in _LOGGED if (unset := facts.OPTIONS[name].unset) is not None and name != "spec_method"}
_MODEL = re.compile(r"""with config: +model=["']([^"']{1,300})|vllm +serve +([^\s-]\S{0,300})|--model[= ](\S{1,300})""")


def fields(text: str) -> dict[str, bool | int | str]:
    # Flags are spelt with hyphens, and fields with underscores.
    text = re.sub(r"--[\w-]+", lambda flag: " " + flag[0][2:].replace("-", "_"), text)
    found = {name: _value(match[1]) for name, pattern in _LOGGED.items() if (match := pattern.search(text))}
    if "speculative_config=None" in text:
        found["spec_method"] = "none"
    return {**_UNSET, **found} if "non-default args" in text else found


def _value(word: str) -> bool | int | str:
    return max(1, int(word)) if word.isdecimal() else {"True": True, "False": False}.get(word, word)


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
