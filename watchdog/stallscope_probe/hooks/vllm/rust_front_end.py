"""Notes when vLLM's Rust front end begins to listen. It loads no probe, but its Python parent holds the same socket."""

import contextlib
import socket
import threading
import time
from typing import Any

from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import STOPS
from stallscope_probe.wrapping import argument, before, wrap

MODULE = "vllm.v1.utils"
_LOOK_SECONDS = 0.25


def watch(module: Any) -> None:
    wrap(getattr(module, "RustFrontendProcessManager", None), "__init__", before(STOPS, _start_looking))


def _start_looking(recorder: Recorder, *args: Any, **kwargs: Any) -> None:
    if isinstance(listener := argument(args, kwargs, 2, "sock"), socket.socket):
        threading.Thread(target=_look, args=(recorder, listener), name="stallscope-listening", daemon=True).start()


def _look(recorder: Recorder, listener: socket.socket) -> None:
    with STOPS.guard(), contextlib.suppress(OSError):  # a start that fails closes the socket
        while not listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            time.sleep(_LOOK_SECONDS)
        recorder.journal.add_fact("identity", has_listened=True)
