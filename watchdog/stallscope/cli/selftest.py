"""`stallscope selftest`: runs the checks under a sidecar of their own, cleans up, and reports."""

import contextlib
import importlib.metadata
import importlib.util
import json
import logging
import os
import platform
import socket
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from stallscope import __version__
from stallscope.incidents.store import IncidentStore
from stallscope.incidents.tracker import IncidentTracker
from stallscope.model.errors import InputError
from stallscope.selftest.checks import STALL_SECONDS, Check, Checks
from stallscope.selftest.ranks import Ranks, RanksFailed
from stallscope.settings import Settings
from stallscope.watch.sidecar import Sidecar
from stallscope_exporters.report import plain
from stallscope_probe import setting

# With the cleaning up, this keeps it within two minutes.
_SECONDS = 105
_START_SECONDS = 70


@dataclass
class _Report:
    environment: dict[str, object]
    checks: list[Check] = field(default_factory=list)
    logs: str = ""
    """The ends of the ranks' logs, if something went wrong."""


def run(*, as_json: bool) -> bool:
    if importlib.util.find_spec("torch") is None:
        raise InputError("the selftest needs torch. Install stallscope in vLLM's environment, and run it there.")
    if setting("PROBE") == "off":
        raise InputError("STALLSCOPE_PROBE is off, so there is nothing to test. Unset it for the selftest.")
    logging.getLogger("stallscope").addHandler(logging.NullHandler())
    report = _Report(_versions())
    with contextlib.ExitStack() as stack:
        for check in _checks(report, stack):
            report.checks.append(check)
            if not as_json:
                print(plain(f"{check.result:<5}{check.name:<16}{check.detail}"), flush=True)
    passed = all(check.result != "FAIL" for check in report.checks)
    if as_json:
        print(json.dumps({"passed": passed, **asdict(report)}, indent=2))
        return passed
    lines = ["", *report.logs.splitlines(), ", ".join(f"{name} {value}" for name, value in report.environment.items())]
    lines.append(f"{'Passed' if passed else 'Failed'}. For a bug report, attach all of this and `nvidia-smi topo -m`.")
    print("\n".join(map(plain, lines)))
    return passed


def _versions() -> dict[str, object]:
    found: dict[str, object] = {"stallscope": __version__, "python": platform.python_version()}
    for package in ("torch", "vllm"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return {**found, "machine": platform.machine()}


def _checks(report: _Report, stack: contextlib.ExitStack) -> Iterator[Check]:
    began = time.monotonic()
    try:  # device marks need a tmpfs
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stallscope-selftest-", dir="/dev/shm")))
    except OSError as error:
        raise InputError(f"cannot write in /dev/shm ({error.strerror}). Mount a tmpfs there, as vLLM needs.") from None
    with socket.create_server(("127.0.0.1", 0)) as free:  # a server on this host may have RAS's usual address
        os.environ["NCCL_RAS_ADDR"] = f"127.0.0.1:{free.getsockname()[1]}"

    for through in ("vllm", "torch"):
        ranks = stack.enter_context(Ranks(folder, folder / through, through))
        ranks.tell("describe")
        try:
            set_up = ranks.answer(began + _START_SECONDS)
            break
        except RanksFailed as error:
            report.logs = "\n".join(filter(None, (report.logs, ranks.logs())))
            ranks.close()
            if through == "torch" or "vllm" not in report.environment or time.monotonic() > began + _START_SECONDS:
                yield Check("start", "FAIL", f"{error} while starting. Check that the GPUs have 2 GB free.")
                return
            yield Check("start", "warn", f"{error} while starting on vLLM's communicators. Trying torch's alone.")
    yield Check("start", "ok", _how(set_up))
    if set_up["gpus"]:
        report.environment["gpus"] = f"{set_up['gpus']} x {set_up['gpu']}"

    settings = Settings.model_construct(dir=folder / through, stall_seconds=STALL_SECONDS)
    sidecar = Sidecar(settings, IncidentTracker(IncidentStore(folder / "incidents")))
    sidecar.start()
    stack.callback(sidecar.stop)
    try:
        yield from Checks(ranks, sidecar.diagnosis, began + _SECONDS, has_gpu=bool(set_up["gpus"])).run()
    except RanksFailed as error:
        yield Check("ranks", "FAIL", f"{error}, so the remaining checks did not run.")
    if any(check.result == "FAIL" for check in report.checks):
        report.logs = "\n".join(filter(None, (report.logs, ranks.logs())))


def _how(set_up: dict[str, object]) -> str:
    if not set_up["gpus"]:
        return "torch sees no GPU, so the two ranks run on gloo, without NCCL or vLLM's communicators."
    through = "vLLM's communicators" if set_up["uses_vllm"] else "torch.distributed, without vLLM's communicators"
    where = "share one GPU, so custom all-reduce is not tried" if set_up["gpus"] == 1 else "have a GPU each"
    return f"Two ranks run on NCCL through {through}. They {where}."
