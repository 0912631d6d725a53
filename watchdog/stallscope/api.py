"""All that a program should import. Every other module may change in any release."""

import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from stallscope import settings
from stallscope.client import Client
from stallscope.drill import like as rebuilding
from stallscope.drill import run as drilling
from stallscope.drill.engine import Engine
from stallscope.drill.oracle import joined
from stallscope.drill.result import DrillResult, Found, Skipped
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
from stallscope.watch import local_socket, once
from stallscope_probe.hooks.vllm import process
from stallscope_probe.recording.state import threads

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
    "DrillResult",
    "Event",
    "Finding",
    "Found",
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
    "Skipped",
    "StackGroup",
    "StalledRequest",
    "StallscopeError",
    "Status",
    "StepReport",
    "Verdict",
    "diagnose",
    "drill",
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
        found = once.diagnose(chosen.dir, chosen.limits, chosen.state_dir)
    return found if deployment is None else found.only(deployment)


def explain(paths: _Path | Iterable[_Path]) -> Diagnosis:
    """As `stallscope explain`: from logs, stack dumps or an incident's bundle."""
    names = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not names:
        raise InputError("no file was given. Give a log, a stack dump or an incident's bundle.")
    return probeless.of_files(names)


def drill(
    llm: Any,
    *,
    seed: int = 0,
    shape: str | None = None,
    skip: Sequence[str] = (),
    like: _Path | None = None,
    seconds: float | None = None,
    sidecar: str | None = None,
) -> DrillResult:
    """As `stallscope drill`, for a `vllm.LLM` that has the probe. Under torchrun, every rank must call it alike.

    It prints its progress and its result to standard error. It returns even if the engine hangs. After a finding, do
    not use `llm` again, and leave with `os._exit`, since an ordinary exit may wait for the engine.
    """
    cause, requests = (None, []) if like is None else rebuilding.cause_of(explain(like))
    plan = drilling.Plan(
        seed=seed, shape=shape, skip=skip, requests=requests, cause=cause, seconds=seconds, quiet_seconds=0
    )
    chosen, engine = settings.load(), Engine(llm, lambda: setattr(threads.current, "foreground", True))

    def of_this_node() -> Diagnosis:
        return joined(local_socket.ask_all(chosen.dir)) or diagnose()

    def has_this_process(diagnosis: Diagnosis, deployment: DeploymentReport) -> bool:
        return any(report.pid == os.getpid() for report in diagnosis.only(deployment.name).processes)

    def command(found_in: str) -> str:
        arguments = f"shape={found_in!r}, seed={seed}" if like is None else f"like={os.fspath(like)!r}"
        arguments += f", skip={list(skip)!r}" * bool(skip and found_in.startswith("mix-"))
        return f"stallscope.api.drill(llm, {arguments})"

    def progress(text: str) -> None:
        if engine.is_first_rank:
            print(f"stallscope: {text}", file=sys.stderr, flush=True)

    ask = of_this_node if sidecar is None else Client(sidecar, chosen.token).diagnose
    result = drilling.run(
        engine, ask, has_this_process, plan, command=command, progress=progress, shares_clock=sidecar is None
    )
    progress(f"The drill has ended.\n{result}")
    return result


def _in_another_process(chosen: settings.Settings) -> Diagnosis:
    """For a program that runs vLLM itself. Reading its own journal would drop its lock, and so make it look dead."""
    command = [sys.executable, "-m", "stallscope", "diagnose", "--json", "--dir", str(chosen.dir)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if not done.stdout:
        raise StallscopeError(f"`stallscope diagnose` failed: {done.stderr.strip()[-300:]} Ask a sidecar with Client.")
    return DIAGNOSIS.validate_json(done.stdout)
