"""The two ways to a diagnosis without the probe: from files, and from a running process."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

import psutil

from stallscope.model.blind_spots import Unseen
from stallscope.model.diagnosis import Diagnosis
from stallscope.model.errors import InputError
from stallscope.probeless import process_trees, sampling
from stallscope.probeless.conclusion import Assessable
from stallscope.probeless.observations import Observations, merged
from stallscope.probeless.text import inputs
from stallscope.probeless.text.files import Progress, UnreadableInput
from stallscope.rules import Limits
from stallscope.vllm import frames, processes

OnOpen = Callable[[str, int | None], Progress]
"""Takes a file's name and size, and returns the function to call with the size of each piece that is read."""


def of_files(
    names: Sequence[str], on_open: OnOpen = lambda *_: lambda _: None, shown: Callable[[str], str] = str
) -> Diagnosis:
    """`-` is standard input. `shown` gives the name under which a file is quoted."""
    parts = [part for name in names for part in _read(name, "standard input" if name == "-" else shown(name), on_open)]
    # An incident rests on the journals, which say more than any log.
    stored = next((part for part in parts if isinstance(part, Diagnosis)), None)
    if stored is None:
        return Assessable(merged(part for part in parts if isinstance(part, Observations))).explain(Limits()).diagnosis
    text = "Only the first incident was read; give the other files by themselves."
    left_out = (Unseen.INPUT_LEFT_OUT.says(text),) * (len(parts) > 1)
    texts = (*stored.blind_spots, *(spot.text for spot in left_out))
    return replace(stored, blind_spots=texts, blind_spot_details=(*stored.blind_spot_details, *left_out))


def _read(name: str, shown: str, on_open: OnOpen) -> list[Observations | Diagnosis]:
    path = os.path.join(name, "incident.json") if os.path.isfile(os.path.join(name, "incident.json")) else name
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(path, "rb") as file:
            return inputs.read(file, shown, on_open(shown, None if name == "-" else os.path.getsize(path) or None))
    except UnreadableInput as error:
        raise InputError(f"{shown} {error}.") from None
    except OSError as error:
        advice = "Give the files in it" if isinstance(error, IsADirectoryError) else "Check its name and permissions"
        raise InputError(f"cannot read {shown} ({error.strerror}). {advice}.") from None


def of_process(pid: int, limits: Limits) -> Diagnosis:
    try:
        root = process_trees.root_of(psutil.Process(pid))
    except (psutil.Error, ValueError, OverflowError):
        advice = "Run this where `ps` shows vLLM, such as in its container."
        raise InputError(f"there is no process {pid}. {advice}") from None
    observations, explanation = sampling.look_at(root, limits)
    stacks = (sample[0] for each in observations.sightings.values() for sample in each.samples)
    if not observations.has_gaps and not any(frames.is_vllm(frame) for stack in stacks for frame in stack):
        raise InputError(f"process {pid} is not part of a running vLLM. Find one with `{processes.HOW_TO_FIND}`.")
    return explanation.diagnosis
