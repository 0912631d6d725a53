"""All that a program should import. Every other module may change in any release."""

import os
import subprocess
import sys
from collections.abc import Iterable

from stallscope import settings
from stallscope.client import Client
from stallscope.model.blind_spots import BlindSpot
from stallscope.model.canary import Canary
from stallscope.model.diagnosis import (
    DIAGNOSIS,
    DeploymentReport,
    Diagnosis,
    Event,
    Gpu,
    IncidentSummary,
    PatchReport,
    ProcessReport,
    Quote,
    StackGroup,
    StepReport,
)
from stallscope.model.errors import InputError, SidecarError, StallscopeError
from stallscope.model.finding import (
    BugExposure,
    Confidence,
    Departure,
    Divergence,
    Finding,
    KnownBug,
    Side,
    Status,
    Verdict,
)
from stallscope.model.scheduled_request import ScheduledRequest
from stallscope.model.snapshot import Frame, Setup, StalledRequest
from stallscope.probeless import explain as probeless
from stallscope.probeless import sampling
from stallscope.watch import once
from stallscope_probe.hooks.vllm import process

__all__ = [
    "BlindSpot",
    "BugExposure",
    "Canary",
    "Client",
    "Confidence",
    "Departure",
    "DeploymentReport",
    "Diagnosis",
    "Divergence",
    "Event",
    "Finding",
    "Frame",
    "Gpu",
    "IncidentSummary",
    "InputError",
    "KnownBug",
    "PatchReport",
    "ProcessReport",
    "Quote",
    "ScheduledRequest",
    "Setup",
    "Side",
    "SidecarError",
    "StackGroup",
    "StalledRequest",
    "StallscopeError",
    "Status",
    "StepReport",
    "Verdict",
    "diagnose",
    "explain",
]

_Path = str | os.PathLike[str]


def diagnose(folder: _Path | None = None, *, pid: int | None = None, deployment: str | None = None) -> Diagnosis:
    """As `stallscope diagnose`: from the journals in `folder` or STALLSCOPE_DIR, or from the stacks of `pid`'s vLLM."""
    chosen = settings.load(dir=folder)
    if pid is not None:
        found = sampling.of_process(pid, chosen.limits)
    elif process.current() is not None:
        found = _in_another_process(chosen)
    else:
        found = once.diagnose(chosen.dir, chosen.limits)
    return found if deployment is None else found.only(deployment)


def explain(paths: _Path | Iterable[_Path]) -> Diagnosis:
    """As `stallscope explain`: from logs, stack dumps or an incident's bundle."""
    names = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not names:
        raise InputError("no file was given. Give a log, a stack dump or an incident's bundle.")
    return probeless.of_files(names)


def _in_another_process(chosen: settings.Settings) -> Diagnosis:
    """For a program that runs vLLM itself. Reading its own journal would drop its lock, and so make it look dead."""
    command = [sys.executable, "-m", "stallscope", "diagnose", "--json", "--dir", str(chosen.dir)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if not done.stdout:
        raise StallscopeError(f"`stallscope diagnose` failed: {done.stderr.strip()[-300:]} Ask a sidecar with Client.")
    return DIAGNOSIS.validate_json(done.stdout)
