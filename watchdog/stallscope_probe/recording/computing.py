"""Tells a process that works from one that waits, by its CPU time and, during a start, by its I/O."""

import ctypes
import opcode
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

LEAST_CPU_SHARE = 0.1
LEAST_BYTES_IN_A_START = 16 << 10
"""Between two looks. Log lines stay below it, and one block of a slow download or a slow disk does not."""

# Python gives up the GIL at these, so a tight loop is nearly always found at the same one. None of them calls into C.
_BETWEEN_CALLS = ("RESUME", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_IO_COUNTERS = (b"rchar:", b"wchar:", b"read_bytes:")


def _uses_gpu() -> bool:
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def _is_between_calls(frame: FrameType) -> bool:
    return frame.f_lasti < 0 or opcode.opname[frame.f_code.co_code[frame.f_lasti]] in _BETWEEN_CALLS


class ComputingCheck:
    def __init__(self, waits_by_spinning: Callable[[], bool] = _uses_gpu) -> None:
        self._waits_by_spinning = waits_by_spinning
        self._clocks = time.monotonic(), time.process_time()
        self._place: tuple[int, int] | None = None
        self._unanswered: set[None] | None = None
        self._bytes: int | None = None

    def has_computed(self, thread: int) -> bool:
        """Since the last call. A wait for a GPU burns CPU too, so with a GPU the thread must also run Python."""
        (then, used), self._clocks = self._clocks, (time.monotonic(), time.process_time())
        if self._clocks[1] - used <= LEAST_CPU_SHARE * (self._clocks[0] - then):
            return False
        if not self._waits_by_spinning():
            return True
        frame = sys._current_frames().get(thread)
        before, self._place = self._place, (id(frame.f_code), frame.f_lasti) if frame else None
        if self._place != before or (frame is not None and _is_between_calls(frame)):
            return True
        return thread == threading.main_thread().ident and self._has_main_thread_run_python()

    def _has_main_thread_run_python(self) -> bool:
        """A loop around one call into C is always found in that call, as a wait is. Only the loop returns to Python.

        The interpreter runs a pending call as soon as its main thread is back. This one is a C function that empties a
        set, so it runs no Python code and cannot raise. At most one is pending at a time.
        """
        if self._unanswered:
            return False
        api, has_asked = ctypes.pythonapi, self._unanswered is not None
        if self._unanswered is None:
            self._unanswered = set()
            api.Py_IncRef(ctypes.py_object(self._unanswered))  # the call may outlive this object
        self._unanswered.add(None)
        if api.Py_AddPendingCall(api.PySet_Clear, ctypes.py_object(self._unanswered)):  # the queue is full
            self._unanswered.clear()
        return has_asked

    def has_moved_data(self) -> bool:
        """Since the last call. A sidecar in another container, or of another user, cannot see this for itself."""
        try:
            with open("/proc/self/io", "rb") as counters:
                moved = sum(int(line.split()[1]) for line in counters if line.startswith(_IO_COUNTERS))
        except OSError:
            return False
        before, self._bytes = self._bytes, moved
        return before is not None and moved - before > LEAST_BYTES_IN_A_START
