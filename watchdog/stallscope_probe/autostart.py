"""STALLSCOPE_AUTOSTART=on: keeps one sidecar running beside vLLM.

A sidecar holds a lock on the folder of journals. Whichever process finds it free starts one, and hands the lock over.
"""

import contextlib
import fcntl
import json
import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import BinaryIO

from stallscope_probe import LOGGER, setting
from stallscope_probe.journal import folder, layout
from stallscope_probe.recording.recorder import Recorder

SIDECAR = "stallscope-sidecar/stallscope"
"""In the probe's folder. No module can have that name, so nothing of it is on vLLM's path."""
_STARTED = "stallscope: Watching "
"""A sidecar logs this once it runs."""

_LOOK_SECONDS, _LONGEST_BACK_OFF_SECONDS, _SETTLED_SECONDS = 2.0, 300.0, 600.0
_MAX_LOG_BYTES, _TAIL_BYTES = 1 << 20, 1 << 16
_AGAIN = ", after a crash that vLLM's log reports."
# With `-m`, a user's own secrets.py or json.py in vLLM's working folder would be run in place of the real module.
_WITHOUT_WORKING_FOLDER = "import sys; sys.path.remove(''); import stallscope.__main__"
_NOT_PASSED_ON = ("PYTHON", "LD_PRELOAD")

log = logging.getLogger(LOGGER)
_being_handed_over: list[int] = []
_unannounced: list[Path] = []
"""The log of the sidecar that this process has started. `vllm serve` starts it before it sets up its own logging."""


def begin(recorder: Recorder) -> None:
    """Leaves this process's settings for the sidecar, and keeps a sidecar running if autostart is on.

    STALLSCOPE_ON_HANG counts even without autostart, since a Ray node or a neighbour may have started a sidecar.
    """
    journal, is_on = recorder.journal, setting("AUTOSTART") == "on"
    if is_on or (os.environ.get("STALLSCOPE_ON_HANG") and "STALLSCOPE_SUPERVISOR" not in os.environ):
        _leave_settings(os.path.join(journal.folder, journal.name + layout.SETTINGS_SUFFIX))
    if is_on:  # on a thread of its own, since a start that blocks must not stop the heartbeat
        threading.Thread(target=_keep_a_sidecar, args=(recorder,), name="stallscope-autostart", daemon=True).start()


def _keep_a_sidecar(recorder: Recorder) -> None:
    journal, started_at, pause = recorder.journal, 0.0, _LOOK_SECONDS
    while not recorder.is_closed:
        try:
            has_tried = _start_if_absent(journal.folder)
        except Exception as error:
            has_tried = True
            if not started_at:
                log.warning("stallscope: cannot start a sidecar (%s). Run `stallscope serve` beside vLLM.", error)
        if has_tried:
            is_failing = started_at and time.monotonic() - started_at < _SETTLED_SECONDS
            pause = min(2 * pause, _LONGEST_BACK_OFF_SECONDS) if is_failing else _LOOK_SECONDS
            started_at = time.monotonic()
        _announce()
        time.sleep(pause if has_tried else _LOOK_SECONDS)


def _leave_settings(path: str) -> None:
    """The sidecar may be another vLLM's, and must treat this one by its own settings. They can hold secrets."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("STALLSCOPE_")}
    if state := variables.get("STALLSCOPE_STATE_DIR"):
        variables["STALLSCOPE_STATE_DIR"] = folder.resolved(state)
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(variables, file)
    except OSError as error:
        log.warning("stallscope: cannot write %s (%s), so a hang will only be reported.", path, error.strerror)


def _start_if_absent(journals: str) -> bool:
    _being_handed_over.append(lock := os.open(journals, os.O_RDONLY | os.O_DIRECTORY))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _start(journals, lock)
    except BlockingIOError:
        return False
    finally:
        os.close(_being_handed_over.pop())
    return True


def _start(journals: str, lock: int) -> None:
    """Starts it through a shell that leaves at once, since vLLM and Ray kill all that descends from their processes."""
    bundled = Path(__file__).parents[1] / SIDECAR
    if not bundled.exists() and not Path(__file__).parents[1].joinpath("stallscope").is_dir():
        raise FileNotFoundError(
            "the probe's folder contains no sidecar; add one with `stallscope install-probe --with-sidecar`"
        )
    program = [str(bundled)] if bundled.exists() else [sys.executable, "-c", _WITHOUT_WORKING_FOLDER]
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_PASSED_ON)}
    output = Path(journals, f"sidecar-{os.getuid()}.log")
    with open(os.open(output, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600), "r+b", buffering=0) as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise PermissionError(f"{output} belongs to another user")
        has_crashed = _report_crash(file, output)
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *program, "serve", "--autostarted"],
            env={**variables, "STALLSCOPE_DIR": journals},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            pass_fds=[lock],
            start_new_session=True,
            check=True,
        )
    if not has_crashed:
        _unannounced[:] = [output]
        _announce()


def _announce() -> None:
    if _unannounced and log.isEnabledFor(logging.INFO):
        log.info("stallscope: started a sidecar, which logs to %s.", _unannounced.pop())


def _report_crash(file: BinaryIO, path: Path) -> bool:
    """Gives one ERROR for a launch whose sidecar keeps failing before it starts, and returns whether it does.

    Any of the launch's processes may start the next sidecar, so they keep their notes in the sidecar's log.
    """
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _TAIL_BYTES))
    heading = f"Starting a sidecar for launch {os.environ.get('STALLSCOPE_LAUNCH')}"
    _, is_ours, since = file.read().decode(errors="replace").rpartition(heading)
    ending, *output = since.strip().splitlines() or [""]
    has_crashed = bool(is_ours and output) and _STARTED not in since
    if has_crashed and ending != _AGAIN:
        log.error("stallscope: the sidecar cannot start: %r. vLLM runs unwatched; see %s.", output[-1][:500], path)
    if size > _MAX_LOG_BYTES:
        file.truncate(0)
    file.write(f"{heading}{_AGAIN if has_crashed else '.'}\n".encode())
    return has_crashed


def _leave_lock_to_parent() -> None:
    """A copy in a forked worker would keep the lock for as long as that lives."""
    _unannounced.clear()
    while _being_handed_over:
        with contextlib.suppress(OSError):
            os.close(_being_handed_over.pop())


os.register_at_fork(after_in_child=_leave_lock_to_parent)
