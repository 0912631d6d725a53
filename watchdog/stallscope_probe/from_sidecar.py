"""The two ways in which a sidecar reaches a process: messages for vLLM's log, and a signal that can end PID 1."""

import contextlib
import fcntl
import json
import logging
import os
import signal
import threading

from stallscope_probe import LOGGER
from stallscope_probe.journal import layout
from stallscope_probe.journal.writer import Journal

EXIT_SIGNAL = 57
"""A real-time signal that nothing in vLLM uses. It is also the exit status."""

_MAX_BYTES = 1 << 18

log = logging.getLogger(LOGGER)


def let_pid_1_be_ended() -> None:
    """The kernel drops a SIGKILL that a container's first process gets from inside, but delivers a handled signal.

    The handler is libc's `_exit`, so it works even while the process holds the GIL. It does to PID 1 what this signal
    does to any other process anyway.
    """
    if os.getpid() == 1 and signal.getsignal(EXIT_SIGNAL) is signal.SIG_DFL:
        import ctypes

        libc = ctypes.CDLL(None)
        libc.signal(EXIT_SIGNAL, libc._exit)


class Messages:
    """A file beside the journal, in which a sidecar leaves lines for vLLM's log. Emptying it acknowledges them."""

    def __init__(self, journal: Journal) -> None:
        self._path: str | None = None
        self._relay: threading.Thread | None = None
        with contextlib.suppress(OSError):
            path = os.path.join(journal.folder, journal.name + layout.MESSAGES_SUFFIX)
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            self._path = path

    def look(self) -> None:
        """Logging may block, so it gets a thread of its own."""
        with contextlib.suppress(OSError, RuntimeError):
            if self._path and os.lstat(self._path).st_size and not (self._relay and self._relay.is_alive()):
                self._relay = threading.Thread(target=_log_all, args=(self._path,), name="stallscope-log", daemon=True)
                self._relay.start()


def _log_all(path: str) -> None:
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "r+b") as file:
        found = os.fstat(file.fileno())
        if found.st_uid != os.geteuid() or found.st_nlink > 1:  # ours was deleted, and somebody else made this one
            return
        fcntl.flock(file, fcntl.LOCK_EX)
        for line in file.read(_MAX_BYTES).splitlines():
            with contextlib.suppress(ValueError, TypeError):
                level, text = json.loads(line)
                log.log(level, "%s", "\n".join(f"stallscope: {part}" for part in str(text).splitlines()))
        file.truncate(0)
