"""A diagnosis from files: logs, dumps and bundles."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

from stallscope.evidence import fingerprint
from stallscope.model.blind_spots import Unseen
from stallscope.model.diagnosis import Diagnosis
from stallscope.model.errors import InputError
from stallscope.probeless.assess import Explainer
from stallscope.probeless.observations import Observations, merged
from stallscope.probeless.text import inputs
from stallscope.probeless.text.files import Progress, UnreadableInput
from stallscope.rules import Limits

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
        return Explainer(merged(part for part in parts if isinstance(part, Observations)), Limits()).explain().diagnosis
    text = "Only the first incident was read; give the other files by themselves, or run `stallscope history`."
    left_out = (Unseen.INPUT_LEFT_OUT.says(text),) * (len(parts) > 1)
    texts = (*stored.blind_spots, *(spot.text for spot in left_out))
    stored = fingerprint.added_to_stored(stored)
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
