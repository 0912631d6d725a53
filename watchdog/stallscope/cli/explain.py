"""`stallscope explain`, and `stallscope diagnose --pid`."""

import contextlib
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

import psutil
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from stallscope.cli.errors import UsageError
from stallscope.hindsight.conclusion import conclude
from stallscope.model.diagnosis import Diagnosis
from stallscope.model.testimony import Testimony, merged
from stallscope.rules import Limits
from stallscope.sources import process_trees
from stallscope.sources.text import inputs
from stallscope.sources.text.files import UnreadableInput
from stallscope.watch import unprobed
from stallscope_exporters.report import plain


def explain(names: Sequence[str]) -> Diagnosis:
    console, parts = Console(stderr=True), []
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        for name in names:
            parts += _read(name, progress)
    # An incident rests on the journals, which say more than any log.
    stored = [part for part in parts if isinstance(part, Diagnosis)]
    if stored:
        left_out = ("Only the first incident was read; give the other files by themselves.",) * (len(parts) > 1)
        return replace(stored[0], blind_spots=(*stored[0].blind_spots, *left_out))
    return unprobed.diagnosis(conclude(merged(part for part in parts if isinstance(part, Testimony)), Limits()))


def _read(name: str, progress: Progress) -> list[Testimony | Diagnosis]:
    shown = "standard input" if name == "-" else plain(name)
    path = os.path.join(name, "incident.json") if os.path.isfile(os.path.join(name, "incident.json")) else name
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(path, "rb") as file:
            task = progress.add_task(shown, total=None if name == "-" else os.path.getsize(path) or None)
            return inputs.read(file, shown, lambda size: progress.advance(task, size))
    except UnreadableInput as error:
        raise UsageError(f"{shown} {error}.") from None
    except OSError as error:
        advice = "Give the files in it" if isinstance(error, IsADirectoryError) else "Check its name and permissions"
        raise UsageError(f"cannot read {shown} ({error.strerror}). {advice}.") from None


def of_process(pid: int, limits: Limits) -> Diagnosis:
    try:
        root = process_trees.root_of(psutil.Process(pid))
    except psutil.Error:
        raise UsageError(
            f"there is no process {pid}. Run this where `ps` shows vLLM, such as in its container."
        ) from None
    testimony, conclusion = unprobed.look_at(root, limits)
    frames = (frame for each in testimony.sightings.values() for sample in each.samples for frame in sample[0])
    if not testimony.has_gaps and not any("vllm/" in frame.file for frame in frames):
        raise UsageError(f"process {pid} is not part of a running vLLM. Find one with `pgrep -fa 'VLLM::|vllm serve'`.")
    return unprobed.diagnosis(conclusion, "py-spy")
