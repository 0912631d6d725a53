"""Samples quiet processes for signs of work. A spinning wait burns CPU, so a process's own CPU time is no sign."""

import contextlib
import math
import re
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from stallscope.model.snapshot import Frame, Occupation, Process, Stack, Vitals
from stallscope.vllm import occupations

_IO_BYTES = 1 << 20
_MEMORY_BYTES = 16 << 20
_CPU_SHARE = 0.1
_MAX_STACKS = 4096

StackOf = Callable[[Process], tuple[float, tuple[Frame, ...]] | None]


@dataclass
class _History:
    last_work: float
    sampled: float
    readings: tuple[float, float, float, float] | None = None
    compiled: float = -math.inf
    device_finished: int = 0
    held_at: int | None = None
    """Its count of context switches, if a tracer held it."""
    stacks: set[int] = field(default_factory=set)


class VitalsSampler:
    def __init__(self, stack_of: StackOf, patience: float = 5.0) -> None:
        """A process counts as compiling for `patience` seconds after it was last seen at it."""
        self._stack_of, self._patience = stack_of, patience
        self._histories: dict[str, _History] = {}

    def sample(self, processes: Collection[Process], probed: Collection[int]) -> Mapping[str, Vitals]:
        """Reading /proc can block on a process in disk wait, so this stays off the thread that runs the rules."""
        now = time.monotonic()
        self._histories = {p.identity.key: self._histories.get(p.identity.key) or _History(now, now) for p in processes}
        return {p.identity.key: self._sample(p, self._histories[p.identity.key], probed, now) for p in processes}

    def _sample(self, process: Process, history: _History, probed: Collection[int], now: float) -> Vitals:
        state, readings, has_compiler = "unknown", None, False
        noted = self._stack_of(process)
        stack = noted[1] if noted and noted[0] >= process.progress else ()
        if process.pid:
            with contextlib.suppress(psutil.Error):
                live = psutil.Process(process.pid)
                state = _state(live, history)
                children, has_compiler = _children_cpu(live, probed)
                readings = (_io_bytes(live), live.memory_info().rss, children, sum(live.cpu_times()[:2]))
        uses_cpu, least_cpu = process.computed_at > history.sampled, _CPU_SHARE * (now - history.sampled)
        if readings and history.readings:
            io, memory, children, own = (new - old for new, old in zip(readings, history.readings, strict=True))
            uses_cpu = max(own, children) > least_cpu
            if io > _IO_BYTES or abs(memory) > _MEMORY_BYTES or children > least_cpu:
                history.last_work = now
            if children > least_cpu and (has_compiler or occupations.awaits_child(stack)):
                history.compiled = now
        if uses_cpu and occupations.runs_compiler(stack):
            history.compiled = history.last_work = now
        if history.device_finished != process.device_finished:
            history.device_finished, history.last_work = process.device_finished, now
        # An endless loop soon runs out of new stacks; a compiler does not.
        if noted:
            path = hash(tuple((frame.function, frame.file) for frame in noted[1]))
            if path not in history.stacks:
                history.last_work = now if history.stacks else history.last_work
                if len(history.stacks) < _MAX_STACKS:
                    history.stacks.add(path)
        history.readings, history.sampled = readings, now
        vitals = Vitals(state, history.last_work)
        if vitals.is_stopped:
            return vitals
        is_compiling = now - history.compiled < self._patience
        return vitals._replace(state=Occupation.COMPILING if is_compiling else _occupation(state, stack))


def _occupation(state: str, stack: Stack) -> str:
    if state == psutil.STATUS_DISK_SLEEP:
        return state
    if occupations.is_in_compiler(stack):
        return Occupation.IN_COMPILER
    return Occupation.MEETING if occupations.is_meeting(stack) else state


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


def _children_cpu(process: psutil.Process, probed: Collection[int]) -> tuple[float, bool]:
    """Of its descendants, living and reaped, apart from those that are watched themselves; and whether one compiles."""
    times = process.cpu_times()
    total, has_compiler = times.children_user + times.children_system, False
    for child in process.children():
        if child.pid not in probed:
            with contextlib.suppress(psutil.Error):
                own, (below, is_below) = child.cpu_times(), _children_cpu(child, probed)
                total += own.user + own.system + below
                has_compiler |= is_below or occupations.is_compiler(child.name())
    return total, has_compiler
