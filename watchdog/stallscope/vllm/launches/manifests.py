"""Finds vLLM's containers in a Compose file, a Kubernetes manifest, or a fragment of either."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import yaml

from stallscope.model.errors import InputError
from stallscope.vllm.launches import commands, shell
from stallscope.vllm.launches.commands import Launch

_FIRST_LINE = re.compile(r"""^[ \t]*([^#\s].*)""", re.MULTILINE)
_START = re.compile(r"""---|- |\{\s*("|$)|\[\s*(["'-]|$|vllm|python)|"?[\w.-]+"?:(\s|$)|(CMD|ENTRYPOINT) \[""")


def is_yaml(text: str) -> bool:
    first = _FIRST_LINE.search(text)
    return bool(first and _START.match(first[1]))


def load(text: str, name: str) -> list[Any]:
    try:
        return list(yaml.safe_load_all(text))
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # a date such as 2025-13-45 gives a ValueError
        raise InputError(f"{name} is not valid YAML: {' '.join(str(error).split())[:300]}. Fix the file") from None


def in_manifest(text: str, launch: Launch) -> Iterator[Launch]:
    documents = load(re.sub(r"\A\s*(CMD|ENTRYPOINT) ", "", textwrap.dedent(text)), "the launch")
    pending = [{"args": node} if isinstance(node, list) and all(map(_is_scalar, node)) else node for node in documents]
    seen = set()  # an alias may name one node any number of times
    for node in pending:
        if isinstance(node, dict | list) and id(node) not in seen:
            seen.add(id(node))
            if isinstance(node, dict) and node.keys() & {"command", "args", "entrypoint"}:
                yield from _in_container(node, launch)
            pending += (child for key, child in _children(node) if not str(key).startswith("x-"))


def _children(node: Any) -> Any:
    return node.items() if isinstance(node, dict) else enumerate(node)


def _is_scalar(node: object) -> bool:
    return not isinstance(node, dict | list)


def _in_container(container: Mapping[str, Any], outer: Launch) -> Iterator[Launch]:
    """In Kubernetes, `command` replaces the image's entry point. In Compose it follows it."""
    is_kubernetes = bool(container.keys() & {"args", "name", "env"})
    launch = _with_variables(container, outer.elsewhere(), outer)
    for volume in _items(container.get("volumes")):
        launch = launch.with_mount(shell.substitute(volume, outer.variables)) if isinstance(volume, str) else launch

    size = 0

    def value_of(reference: re.Match[str]) -> str:
        nonlocal size
        if is_kubernetes:
            value = launch.variables.get(reference[1], reference[0])
        else:
            value = "$" if reference[0] == "$$" else shell.substitute(reference[0], outer.variables)
        size = shell.checked_size(size + len(value))
        return value

    def filled_in(text: str) -> str:
        return re.sub(r"\$\((\w+)\)" if is_kubernetes else r"\$\$|\$\w+|\$\{[^{}]*\}", value_of, text)

    def words(key: str) -> list[str] | None:
        if isinstance(given := container.get(key), str):  # Compose splits it into words, with no shell
            lines = shell.commands(filled_in(given).replace("\\\n", " ").replace("\n", " "))
            split = [[word for quoted in line for word in shell.expand(quoted, {})] for line in lines]
            return [word for line in split for word in (";", *line)][1:]
        return None if given is None else [filled_in(_text(word)) for word in _items(given)]

    entrypoint, arguments = (
        (words("command"), words("args")) if is_kubernetes else (words("entrypoint"), words("command"))
    )
    yield from commands.in_container(filled_in(_text(container.get("image", ""))), entrypoint, arguments or [], launch)


def _with_variables(container: Mapping[str, Any], launch: Launch, outer: Launch) -> Launch:
    for file in _items(container.get("env_file")):
        launch = launch.with_variables_from(_text(file.get("path") if isinstance(file, dict) else file))
    if container.get("envFrom"):
        launch = launch.doubting("The variables in 'envFrom' cannot be read here.")
    given = container.get("environment")
    pairs = list(given.items()) if isinstance(given, dict) else []
    for entry in [] if pairs else _items(given):
        name, has_value, value = _text(entry).partition("=")
        pairs.append((name, value if has_value else None))
    variables = {
        name: shell.substitute(f"${name}" if value is None else _text(value), outer.variables) for name, value in pairs
    }
    for entry in _items(container.get("env")):
        if isinstance(entry, dict):
            name = _text(entry.get("name"))
            variables[name] = f"${name}" if "valueFrom" in entry else _text(entry.get("value", ""))
    return replace(launch, variables={**launch.variables, **{str(name): value for name, value in variables.items()}})


def _items(node: Any) -> list[Any]:
    return node if isinstance(node, list) else [] if node is None else [node]


def _text(node: object) -> str:
    if not _is_scalar(node):
        return "{{ a list or a mapping in the place of a word }}"
    return json.dumps(node) if isinstance(node, bool) else str(node)
