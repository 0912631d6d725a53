"""Notes when vLLM's Rust front end begins to listen. It loads no probe, but its Python parent makes its socket."""

import contextlib
import itertools
import os
import socket
import threading
import time
from typing import Any

from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import STOPS
from stallscope_probe.wrapping import argument, before, wrap

MODULE = "vllm.v1.utils"
_LOOK_SECONDS = 0.5
_TABLES = {socket.AF_INET: "/proc/self/net/tcp", socket.AF_INET6: "/proc/self/net/tcp6"}
_STATE, _INODE, _LISTEN = 3, 9, "0A"


def watch(module: Any) -> None:
    wrap(getattr(module, "RustFrontendProcessManager", None), "__init__", before(STOPS, _start_looking))


def _start_looking(recorder: Recorder, *args: Any, **kwargs: Any) -> None:
    """The parent is about to close the socket, and a copy of ours would keep the port open. So its inode is kept."""
    if isinstance(listener := argument(args, kwargs, 2, "sock"), socket.socket) and listener.family in _TABLES:
        sought = (recorder, _TABLES[listener.family], str(os.fstat(listener.fileno()).st_ino))
        threading.Thread(target=_look, args=sought, name="stallscope-listening", daemon=True).start()


def _look(recorder: Recorder, table: str, inode: str) -> None:
    with STOPS.guard(), contextlib.suppress(OSError):  # without /proc, the sidecar waits for 30 s instead
        while not _listens(table, inode):
            time.sleep(_LOOK_SECONDS)
        recorder.journal.add_fact("identity", has_listened=True)


def _listens(table: str, inode: str) -> bool:
    """The kernel lists listening sockets first, so this stays cheap with many connections."""
    with open(table) as lines:
        rows = (line.split() for line in itertools.islice(lines, 1, None))
        return any(row[_INODE] == inode for row in itertools.takewhile(lambda row: row[_STATE] == _LISTEN, rows))
