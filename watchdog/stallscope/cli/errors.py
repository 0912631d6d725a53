import sys

import typer


class UsageError(typer.Exit):
    """Says what is wrong and what to do, and exits with 2."""

    def __init__(self, message: str) -> None:
        print(f"stallscope: {message}", file=sys.stderr)
        super().__init__(2)
