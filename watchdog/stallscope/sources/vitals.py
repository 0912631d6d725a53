"""Samples quiet processes for signs of work. A spinning wait burns CPU, so a process's own CPU time is no sign."""

import contextlib
import re
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from stallscope.model.snapshot import Frame, Process, Vitals

_IO_BYTES = 1 << 20
_MEMORY_BYTES = 16 << 20
_CHILD_CPU_SHARE = 0.1
_MAX_STACKS = 4096

StackOf = Callable[[Process], tuple[float, tuple[Frame, ...]] | None]


@dataclass
class _History:
    last_work: float
    sampled: float
    readings: tuple[float, float, float] | None = None
    device_finished: int = 0
    held_at: int | None = None
    """Its count of context switches, if a tracer held it."""
    stacks: set[int] = field(default_factory=set)


class VitalsSampler:
    def __init__(self, stack_of: StackOf) -> None:
        self._stack_of = stack_of
        self._histories: dict[str, _History] = {}

    def sample(self, processes: Collection[Process], probed: Collection[int]) -> Mapping[str, Vitals]:
        """Reading /proc can block on a process in disk wait, so this stays off the thread that runs the rules."""
        now = time.monotonic()
        self._histories = {p.identity.key: self._histories.get(p.identity.key) or _History(now, now) for p in processes}
        return {p.identity.key: self._sample(p, self._histories[p.identity.key], probed, now) for p in processes}

    def _sample(self, process: Process, history: _History, probed: Collection[int], now: float) -> Vitals:
        state, readings = "unknown", None
        if process.pid:
            with contextlib.suppress(psutil.Error):
                live = psutil.Process(process.pid)
                state = _state(live, history)
                readings = (_io_bytes(live), live.memory_info().rss, _children_cpu(live, probed))
        if readings and history.readings:
            io, memory, cpu = (new - old for new, old in zip(readings, history.readings, strict=True))
            if io > _IO_BYTES or abs(memory) > _MEMORY_BYTES or cpu > _CHILD_CPU_SHARE * (now - history.sampled):
                history.last_work = now
        if history.device_finished != process.device_finished:
            history.device_finished, history.last_work = process.device_finished, now
        # An endless loop soon runs out of new stacks; a compiler does not.
        if noted := self._stack_of(process):
            path = hash(tuple((frame.function, frame.file) for frame in noted[1]))
            if path not in history.stacks:
                history.last_work = now if history.stacks else history.last_work
                if len(history.stacks) < _MAX_STACKS:
                    history.stacks.add(path)
        history.readings, history.sampled = readings, now
        return Vitals(state, history.last_work)


def _state(process: psutil.Process, history: _History) -> str:
    """A tracer's stop is a mere pause unless it lasts from one sample to the next. py-spy always lets go."""
    state, held_before = str(process.status()), history.held_at
    history.held_at = sum(process.num_ctx_switches()) if state == psutil.STATUS_TRACING_STOP else None
    if history.held_at is not None and (history.held_at != held_before or _tracer(process) == "py-spy"):
        return "paused"
    return state


def _tracer(process: psutil.Process) -> str | None:
    with contextlib.suppress(OSError):
        if found := re.search(rb"^TracerPid:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_bytes(), re.MULTILINE):
            return Path(f"/proc/{int(found[1])}/comm").read_text(errors="replace").strip()
    return None


def _io_bytes(process: psutil.Process) -> int:
    try:
        io = process.io_counters()
    except (psutil.AccessDenied, AttributeError):
        return 0
    return io.read_chars + io.write_chars + io.read_bytes


def _children_cpu(process: psutil.Process, probed: Collection[int]) -> float:
    """Of its descendants, living and reaped, apart from those that are watched themselves."""
    times = process.cpu_times()
    total = times.children_user + times.children_system
    for child in process.children():
        if child.pid not in probed:
            with contextlib.suppress(psutil.Error):
                own = child.cpu_times()
                total += own.user + own.system + _children_cpu(child, probed)
    return total
