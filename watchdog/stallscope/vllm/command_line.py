"""Takes a `vllm serve` command line apart, as vLLM's own parser does."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from stallscope.model.errors import InputError

_SHORT = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "dpb": "data_parallel_backend",
    "ep": "enable_expert_parallel",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "O": "optimization_level",
}
_FLAG = re.compile(r"--?[A-Za-z]")
_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SHORTEST_ABBREVIATION = 12


class Launch(NamedTuple):
    program: str
    variables: Mapping[str, str]
    """Those that are set in front of the program."""
    options: Mapping[str, Any]
    """By name, with underscores. JSON and dotted values are dicts."""


def parse(tokens: Sequence[str], known: Iterable[str], read_config: Callable[[str], Mapping[str, Any]]) -> Launch:
    """An abbreviation is understood if it is of one of the `known` options."""
    rest, variables = list(tokens[1:] if tokens[:1] == ["env"] else tokens), {}
    while rest and (found := _VARIABLE.fullmatch(rest[0])):
        variables[found[1]] = found[2]
        del rest[0]
    start = next((n + 1 for n, word in enumerate(rest) if word == "serve" or word.endswith("api_server")), None)
    if start is None or not any("vllm" in word for word in rest[:start]):
        raise InputError("that is no `vllm serve` command. Try: stallscope check -- vllm serve MODEL -tp 2")
    flags, from_file = rest[start:], []
    if "--config" in flags[:-1]:
        position = flags.index("--config")
        from_file = [word for pair in read_config(flags[position + 1]).items() for word in _as_words(*pair)]
        del flags[position : position + 2]
    names = set(known)
    options = {**_options(from_file, names), **_options(flags, names)}
    if "model" not in options:
        raise InputError("the command names no model. Give it as vLLM wants it: vllm serve MODEL")
    return Launch(rest[0], variables, options)


def _as_words(key: object, value: object) -> list[str]:
    if isinstance(value, bool):
        return [f"--{key}" if value else f"--no-{key}"]
    return [f"--{key}={json.dumps(value, default=str) if isinstance(value, dict | list) else value}"]


def _options(tokens: Sequence[str], known: set[str]) -> dict[str, Any]:
    """Dotted values together replace the option's JSON, wherever they stand."""
    plain: dict[str, Any] = {"model": tokens[0]} if tokens and not _FLAG.match(tokens[0]) else {}
    dotted: dict[str, Any] = {}
    for word, following in zip(tokens, [*tokens[1:], "--end"], strict=False):
        if not _FLAG.match(word):
            continue
        flag, has_value, text = re.sub(r"^-O(\d)$", r"-O=\1", word).partition("=")
        name, *path = flag.lstrip("-").split(".")
        name = _full_name(name.replace("-", "_"), known) if flag.startswith("--") else _SHORT.get(name, name)
        value = _value(text if has_value else following, flag) if has_value or not _FLAG.match(following) else True
        if name.startswith("no_") and not has_value:
            name, value = name[3:], False
        elif value is not True and _is_a_switch(name) and not has_value and not path and "model" not in plain:
            plain["model"], value = following, True
        target = dotted if path else plain
        for key in (name, *path)[:-1]:
            target[key] = target[key] if isinstance(target.get(key), dict) else {}
            target = target[key]
        target[(name, *path)[-1]] = value
    return {**_loose_model(tokens), **plain, **dotted}


def _is_a_switch(name: str) -> bool:
    return name.startswith(("enable_", "disable_", "enforce_", "trust_")) or name == "async_scheduling"


def _loose_model(tokens: Sequence[str]) -> dict[str, str]:
    """A model after a flag's value."""
    triples = zip(tokens, tokens[1:], [*tokens[2:], "--end"], strict=False)
    loose = (last for first, second, last in triples if _FLAG.match(first) and not _FLAG.match(second))
    return next(({"model": word} for word in loose if not _FLAG.match(word)), {})


def _full_name(name: str, known: set[str]) -> str:
    longer = [each for each in known if each.startswith(name)] if len(name) >= _SHORTEST_ABBREVIATION else []
    return longer[0] if len(longer) == 1 else name


def _value(text: str, flag: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        if text.lstrip().startswith("{") and flag.replace("-", "_").endswith(("_config", "_sc", "_cc")):
            raise InputError(
                f"the value of {flag} is no JSON. Put it in single quotes, with double quotes inside"
            ) from None
    if short := re.fullmatch(r"(\d{1,12}(?:\.\d{1,6})?)([kmgKMG])", text):  # 32k is 32,000, and 32K is 32,768
        return int(float(short[1]) * (1024 if short[2].isupper() else 1000) ** ("kmg".index(short[2].lower()) + 1))
    return {"True": True, "False": False}.get(text, text)
