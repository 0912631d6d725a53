"""Reads the source of the installed vLLM, since a fork or a backport may not behave as its version number says."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any


class AlreadyFixed(Exception):
    """The code has a fix of its own, on top of which the patch would cause a hang."""


class Unfamiliar(Exception):
    """The code is not what the patch was written for."""


class Source:
    """The syntax of one method."""

    def __init__(self, owner: Any, name: str) -> None:
        self.name = f"{owner.__name__}.{name}"
        try:
            self._tree = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(getattr(owner, name)))))
        except (AttributeError, OSError, TypeError, SyntaxError):
            raise Unfamiliar(f"the source of {self.name} cannot be read") from None

    def calls(self, *fragments: str) -> int:
        """How many calls there are of something whose name holds one of the fragments."""
        return sum(1 for _ in _calls(self._tree, fragments))

    def calls_in_loop(self, *fragments: str) -> bool:
        loops = (node for node in ast.walk(self._tree) if isinstance(node, ast.For | ast.While | ast.ListComp))
        return any(next(_calls(loop, fragments), None) for loop in loops)

    def mentions(self, fragment: str) -> bool:
        return any(fragment in _name(node) for node in ast.walk(self._tree))

    def expect(self, holds: object, what: str) -> None:
        if not holds:
            raise Unfamiliar(f"{self.name} {what}")


def _calls(tree: ast.AST, fragments: tuple[str, ...]) -> Iterator[ast.Call]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and any(fragment in _name(node.func) for fragment in fragments):
            yield node


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
