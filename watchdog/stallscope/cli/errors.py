"""How a command refuses."""

import contextlib
import sys
from collections.abc import Iterator

import typer

from stallscope.model.errors import StallscopeError


class UsageError(typer.Exit):
    """Says what is wrong and what to do, and exits with 2."""

    def __init__(self, message: str) -> None:
        print(f"stallscope: {message}", file=sys.stderr)
        super().__init__(2)


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except StallscopeError as error:
        raise UsageError(str(error)) from None
