"""`stallscope demo`: stages a hang in real processes, and watches it with the real probe and sidecar."""

import contextlib
import importlib.util
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from stallscope.demo.scenarios import RANKS, SCENARIOS
from stallscope.incidents.store import IncidentStore
from stallscope.incidents.tracker import IncidentTracker
from stallscope.model.diagnosis import Diagnosis
from stallscope.model.errors import InputError
from stallscope.model.finding import Confidence, Status
from stallscope.settings import Settings
from stallscope.watch.sidecar import Sidecar

_PATIENCE_SECONDS = 120
_HEALTHY_STEPS = 600
_ROUND_SECONDS = 150


def _introduce(name: str) -> None:
    if name not in SCENARIOS:
        raise InputError(f"there is no scenario {name!r}. Choose one of: {', '.join(SCENARIOS)}.")
    if importlib.util.find_spec("torch") is None:
        raise InputError("the demo needs torch. Install stallscope with its extra: pip install '.[demo]'")
    _say(f"This is a miniature engine, not vLLM: {RANKS} real processes on real gloo, watched by the real probe.")
    _say(f"Scenario {name}: {SCENARIOS[name].story}\n")


def stay(name: str, journals: Path) -> None:
    """For a sidecar that runs elsewhere: serves, hangs and starts again, until it is stopped."""
    _introduce(name)
    while True:
        _say(f"Serving for half a minute, then hanging. The journals are in {journals}.")
        with (
            tempfile.TemporaryDirectory(prefix="stallscope-demo-") as scratch,
            _ranks(name, Path(scratch), journals, _HEALTHY_STEPS),
        ):
            time.sleep(_ROUND_SECONDS)


def run_demo(name: str) -> tuple[Diagnosis, bool]:
    """The diagnosis, and whether it is the hang that was staged."""
    _introduce(name)
    scenario = SCENARIOS[name]
    logging.getLogger("stallscope").addHandler(logging.NullHandler())

    with tempfile.TemporaryDirectory(prefix="stallscope-demo-") as scratch:
        folder = Path(scratch)
        settings = Settings.model_construct(dir=folder / "journals")
        sidecar = Sidecar(settings, IncidentTracker(IncidentStore(folder / "state")))
        sidecar.start()
        with _ranks(name, folder, folder / "journals") as ranks:
            diagnosis = _await_hang(sidecar, ranks)
            sidecar.stop()
        heads = [(finding.confidence, finding.culprits) for finding in diagnosis.findings[:1]]
        caught = diagnosis.status is Status.HUNG and heads == [(Confidence.PROVED, (scenario.culprit,))]
        if not caught:
            _say(f"The staged hang was not caught. The ranks wrote:\n{(folder / 'log').read_text(errors='replace')}")
    return diagnosis, caught


@contextlib.contextmanager
def _ranks(
    name: str, folder: Path, journals: Path, healthy_steps: int = 0
) -> Iterator[list["subprocess.Popen[bytes]"]]:
    environment = {key: value for key, value in os.environ.items() if not key.startswith("STALLSCOPE_")}
    environment |= {"STALLSCOPE_DIR": str(journals), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(folder / "log", "wb"))
        ranks = []
        for rank in range(RANKS):
            command = [sys.executable, "-m", "stallscope.demo.rank", name, str(rank), str(folder / "store")]
            command.append(str(healthy_steps))
            ranks.append(
                subprocess.Popen(command, env=environment, cwd=folder, stdin=subprocess.PIPE, stdout=log, stderr=log)
            )
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].terminate)  # a sidecar would take SIGKILL for a crash
        yield ranks


def _await_hang(sidecar: Sidecar, ranks: list["subprocess.Popen[bytes]"]) -> Diagnosis:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        diagnosis = sidecar.diagnosis()
        has_evidence = all(process.scheduler_output for process in diagnosis.processes)
        has_ended = any(rank.poll() is not None for rank in ranks)
        if (diagnosis.status is Status.HUNG and has_evidence) or has_ended or time.monotonic() > deadline:
            return diagnosis
        time.sleep(0.1)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
