"""Tells a long forward pass from one that will never end, by its size, by earlier passes and by the GPU's signs."""

import enum
from collections import deque
from typing import NamedTuple

from stallscope.model.snapshot import Process, Step

_MARGIN = 3
"""A pass may take this many times as long as earlier ones. Each chunk of a prefill attends to a longer context."""
_DECODE_STALL_PERIODS = 1.8
"""With the default settings, a decode step that never ends is thus found within 10 s."""
_PREFILL_HANG_PERIODS = 5
"""With the default settings this is 300 s, after which vLLM itself gives up on a step."""
_MEMORY_SECONDS = 3600


class Sign(enum.Enum):
    """What shows that a process may be computing."""

    MEMORY_ACTIVE = enum.auto()
    """Its GPU reads or writes memory, which a GPU that waits does not."""
    UNKNOWN = enum.auto()
    """Its host uses the CPU, or its GPU has unfinished work and NVML cannot be asked about it."""
    SPINNING = enum.auto()
    """Its GPU runs a kernel without any memory activity, as it does in a wait."""


class _Pass(NamedTuple):
    began: float
    seconds: float
    tokens: int
    is_decode: bool


class PassHistory:
    """The long passes of one process. A pass is seen only if the process stands still in it for a second or more."""

    def __init__(self, stall_seconds: float, hang_seconds: float) -> None:
        self._stall, self._hang = stall_seconds, hang_seconds
        self._finished: deque[_Pass] = deque(maxlen=64)
        self._current: _Pass | None = None

    def deadline(self, process: Process, sign: Sign, marked_at: float, now: float) -> float:
        """Until when the process's pass counts as work. `marked_at` is when its GPU was last seen to finish a mark."""
        steps = _unfinished_steps(process, marked_at)
        step = max(steps, key=lambda step: (not _is_decode(process, step), step.tokens))
        began = max(process.progress, marked_at)
        if self._current and self._current.began != began:
            self._finished.append(self._current)
        self._current = current = _Pass(began, now - began, max(1, step.tokens), _is_decode(process, step))
        largest = max((earlier.tokens for earlier in process.steps if earlier.serial < steps[0].serial), default=1)
        by_sign = self._granted(sign, growth=current.tokens / max(1, largest))
        allowed = max(by_sign, _MARGIN * self._usual_seconds(current))
        return began + (min(allowed, _DECODE_STALL_PERIODS * self._stall) if current.is_decode else allowed)

    def forget_current(self) -> None:
        """For a pass that something else has held up, so that it says nothing of how long passes take."""
        self._current = None

    def _usual_seconds(self, current: _Pass) -> float:
        """The longest that a recent pass of its kind took, in proportion to their tokens."""
        alike = (
            earlier
            for earlier in self._finished
            if earlier.is_decode == current.is_decode and current.began - earlier.began < _MEMORY_SECONDS
        )
        return max((earlier.seconds * min(2, current.tokens / earlier.tokens) for earlier in alike), default=0.0)

    def _granted(self, sign: Sign, growth: float) -> float:
        """The time that a pass gets without a long one before it. `growth` is its size over the largest lately."""
        if sign is Sign.MEMORY_ACTIVE:
            return self._hang * min(max(1, growth), _PREFILL_HANG_PERIODS)
        return min(self._stall * growth, self._hang) if sign is Sign.UNKNOWN else 0.0


def _unfinished_steps(process: Process, marked_at: float) -> list[Step]:
    """Under async scheduling and PP, the host opens further steps while the GPU is still on an earlier one."""
    config = process.identity.config
    ahead = int(config.get("pp", 1)) - 1 + bool(config.get("async_scheduling"))
    has_moved_on = ahead > 0 and marked_at > process.steps[-1].opened
    return list(process.steps[-1 - ahead + has_moved_on :])


def _is_decode(process: Process, step: Step) -> bool:
    per_request = 1 + int(process.identity.config.get("spec_tokens", 0))
    return step.kind == "dummy" or step.tokens <= step.requests * per_request
