"""Tells a process that computes from one that waits, by its CPU time."""

import opcode
import sys
import time
from collections.abc import Callable
from types import FrameType

_LEAST_CPU_SHARE = 0.1
# Python gives up the GIL at these, so a tight loop is nearly always found at the same one. None of them calls into C.
_BETWEEN_CALLS = ("RESUME", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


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

    def has_computed(self, thread: int) -> bool:
        """Since the last call. A wait for a GPU burns CPU too, so with a GPU the thread must also run Python."""
        (then, used), self._clocks = self._clocks, (time.monotonic(), time.process_time())
        if self._clocks[1] - used <= _LEAST_CPU_SHARE * (self._clocks[0] - then):
            return False
        if not self._waits_by_spinning():
            return True
        frame = sys._current_frames().get(thread)
        before, self._place = self._place, (id(frame.f_code), frame.f_lasti) if frame else None
        return self._place != before or (frame is not None and _is_between_calls(frame))
