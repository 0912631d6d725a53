"""Lets `stallscope check --ignore` take several ids. An option of Click's takes one value."""

import itertools
from typing import Any

from typer.core import TyperCommand


class SeveralIgnored(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from stallscope_probe.bugs import BUGS  # other commands need not wait for it

        ids, own = {bug.id for bug in BUGS}, list(itertools.takewhile("--".__ne__, args))
        rewritten, is_in_list = [], False
        for previous, word in itertools.pairwise(["", *own]):
            is_further_id = is_in_list and (word in ids or ("--" in args and not word.startswith("-")))
            rewritten += ["--ignore", word] if is_further_id else [word]
            is_in_list = is_further_id or previous == "--ignore"
        return super().parse_args(ctx, rewritten + args[len(own) :])
