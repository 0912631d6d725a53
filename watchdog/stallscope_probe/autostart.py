"""STALLSCOPE_AUTOSTART=on: keeps one sidecar running beside vLLM.

A sidecar holds a lock on the folder of journals. Whichever process finds it free starts one, and hands the lock over.
"""

import contextlib
import fcntl
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

from stallscope_probe import LOGGER
from stallscope_probe.journal import folder

SIDECAR = "stallscope-sidecar/stallscope"
"""In the probe's folder. No module can have that name, so nothing of it is on vLLM's path."""

_LOOK_SECONDS, _LONGEST_BACK_OFF_SECONDS, _SETTLED_SECONDS = 2.0, 300.0, 600.0
_MAX_LOG_BYTES = 1 << 20
_NOT_PASSED_ON = ("PYTHON", "LD_PRELOAD")

log = logging.getLogger(LOGGER)
_being_handed_over: list[int] = []


class Keeper:
    """For a thread that may block."""

    def __init__(self) -> None:
        self._look_at = self._started_at = 0.0
        self._back_off = _LOOK_SECONDS

    def look(self) -> None:
        if (now := time.monotonic()) < self._look_at:
            return
        self._look_at = now + _LOOK_SECONDS
        try:
            if not _start_if_absent(folder.configured()):
                return
        except Exception as error:
            log.warning("stallscope: cannot start a sidecar (%s). Run `stallscope serve` beside vLLM.", error)
        is_failing = self._started_at and now - self._started_at < _SETTLED_SECONDS
        self._back_off = min(2 * self._back_off, _LONGEST_BACK_OFF_SECONDS) if is_failing else _LOOK_SECONDS
        self._started_at, self._look_at = now, now + self._back_off


def _start_if_absent(journals: str) -> bool:
    _being_handed_over.append(lock := os.open(journals, os.O_RDONLY | os.O_DIRECTORY))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _start(Path(journals, f"sidecar-{os.getuid()}.log"), lock)
    except BlockingIOError:
        return False
    finally:
        os.close(_being_handed_over.pop())
    return True


def _start(output: Path, lock: int) -> None:
    """By way of a shell that leaves at once, since vLLM and Ray kill all that descends from their processes."""
    bundled = Path(__file__).parents[1] / SIDECAR
    if not bundled.exists() and not Path(__file__).parents[1].joinpath("stallscope").is_dir():
        raise FileNotFoundError("the probe's folder has none; write it with `install-probe --with-sidecar`")
    program = [str(bundled)] if bundled.exists() else [sys.executable, "-m", "stallscope"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_PASSED_ON)}
    is_full = output.exists() and output.stat().st_size > _MAX_LOG_BYTES
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_TRUNC * is_full
    with open(os.open(output, flags, 0o600), "wb") as file:
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *program, "serve", "--autostarted"],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            pass_fds=[lock],
            start_new_session=True,
            check=True,
        )
    log.info("stallscope: started a sidecar, which logs to %s.", output)


def _leave_lock_to_parent() -> None:
    """A copy in a forked worker would keep the lock for as long as that lives."""
    while _being_handed_over:
        with contextlib.suppress(OSError):
            os.close(_being_handed_over.pop())


os.register_at_fork(after_in_child=_leave_lock_to_parent)
