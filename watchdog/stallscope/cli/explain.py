"""`stallscope explain`, with a progress bar."""

from collections.abc import Sequence
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from stallscope.model.diagnosis import Diagnosis
from stallscope.probeless import explain as probeless
from stallscope_exporters.report import plain


def explain(names: Sequence[str]) -> Diagnosis:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        return probeless.of_files(
            names, lambda name, size: partial(bars.advance, bars.add_task(name, total=size)), plain
        )
