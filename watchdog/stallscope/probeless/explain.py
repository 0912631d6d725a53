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
from stallscope.model.finding import Status
from stallscope.probeless.assess import Explainer
from stallscope.probeless.observations import Observations, merged
from stallscope.probeless.text import inputs, log, timeline
from stallscope.probeless.text.files import Progress, UnreadableInput
from stallscope.rules import Limits

OnOpen = Callable[[str, int | None], Progress]
"""Takes a file's name and size, and returns the function to call with the size of each piece that is read."""


def of_files(
    names: Sequence[str], on_open: OnOpen = lambda *_: lambda _: None, shown: Callable[[str], str] = str
) -> Diagnosis:
    """`-` is standard input. `shown` gives the name under which a file is quoted."""
    parts = [part for name in names for part in _read(name, "standard input" if name == "-" else shown(name), on_open)]
    diagnoses = [part for part in parts if isinstance(part, Diagnosis)]
    # An incident rests on the journals, which say more than any log.
    if diagnoses and (len(diagnoses) == len(parts) or any(diagnosis.findings for diagnosis in diagnoses)):
        return _stored(diagnoses, has_other_files=len(diagnoses) < len(parts))
    logs = timeline.rotated_sets(part for part in parts if isinstance(part, timeline.LogFile))
    found = [observations for files in logs for observations in log.read(files)]
    observations = merged([*found, *(part for part in parts if isinstance(part, Observations))])
    if diagnoses:  # it may be of another time
        observations.notes.append(Unseen.INPUT_LEFT_OUT.says("A saved diagnosis without a finding was left out."))
    return Explainer(observations, Limits()).explain().diagnosis


def _stored(diagnoses: Sequence[Diagnosis], *, has_other_files: bool) -> Diagnosis:
    chosen = next((diagnosis for diagnosis in diagnoses if diagnosis.findings), None)
    chosen = chosen or min(diagnoses, key=lambda diagnosis: list(Status).index(diagnosis.status))
    chosen = fingerprint.added_to_stored(chosen)
    incident = next(
        (f"incident {finding.incident}" for finding in chosen.findings if finding.incident), "one diagnosis"
    )
    texts = []
    if len(diagnoses) > 1:
        texts.append(
            f"This shows only {incident} of the {len(diagnoses)} given. `stallscope history FILE...` compares them."
        )
    if has_other_files:
        texts.append("The logs and dumps were not read, since an incident was given too. Give them without it.")
    details = (*chosen.blind_spot_details, *map(Unseen.INPUT_LEFT_OUT.says, texts))
    return replace(chosen, blind_spots=(*chosen.blind_spots, *texts), blind_spot_details=details)


def _read(name: str, shown: str, on_open: OnOpen) -> list[inputs.Content]:
    path = os.path.join(name, "incident.json") if os.path.isfile(os.path.join(name, "incident.json")) else name
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(path, "rb") as file:
            return inputs.read(file, shown, on_open(shown, None if name == "-" else os.path.getsize(path) or None))
    except UnreadableInput as error:
        raise InputError(f"{shown} {error}.") from None
    except OSError as error:
        advice = "Give the files in it" if isinstance(error, IsADirectoryError) else "Check its name and permissions"
        raise InputError(f"cannot read {shown} ({error.strerror}). {advice}.") from None
