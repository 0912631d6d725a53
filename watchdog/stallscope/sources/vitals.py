"""Samples quiet processes for signs of work. A spinning wait burns CPU, so CPU time alone is no such sign."""

import contextlib
import math
import os
import re
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import psutil

from stallscope.model.snapshot import Frame, GpuUse, Occupation, Process, Stack, StartPlace, Vitals
from stallscope.sources.passes import PassHistory, Sign
from stallscope.vllm import occupations
from stallscope_probe.recording.computing import LEAST_BYTES_IN_A_START, LEAST_CPU_SHARE

# What counts as work between two samples. A server writes logs and metrics all the time, and a start does not.
_LEAST_IO_BYTES, _LEAST_MEMORY_BYTES = 1 << 20, 16 << 20
_LEAST_MEMORY_BYTES_IN_A_START = 1 << 20
_MAX_STACKS = 4096
_FRESH_SECONDS = 2.0

StackOf = Callable[[Process], tuple[float, tuple[Frame, ...]] | None]
_Tree = Mapping[int, list[psutil.Process]]
_Answer = TypeVar("_Answer")
_Default = TypeVar("_Default")


class Gpus(Protocol):
    """The latest readings of the GPUs and their network. Neither method blocks."""

    def use_of(self, process: Process) -> GpuUse | None: ...

    def rdma_errors_since(self, moment: float) -> Mapping[str, int]: ...


class _Usage(NamedTuple):
    """What a process has used, and what its descendants without a probe have used."""

    cpu: float = 0.0
    io: float = 0.0
    memory: float = 0.0
    children_cpu: float = 0.0
    children_io: float = 0.0


@dataclass
class _History:
    last_work: float
    sampled: float
    device_finished: int
    usage: _Usage | None = None
    compiled: float = -math.inf
    used_cpu: float = -math.inf
    gpu_worked: float = -math.inf
    marked: float = -math.inf
    """When its GPU was last seen to finish a device mark."""
    held_at: int | None = None
    """Its count of context switches, if a tracer held it."""
    stacks: set[int] = field(default_factory=set)
    places: deque[StartPlace | None] = field(default_factory=lambda: deque(maxlen=5))
    place: StartPlace | None = None
    """The most common of those."""


class _Sample(NamedTuple):
    now: float
    state: str
    stack: Stack
    has_new_stack: bool
    growth: _Usage
    uses_cpu: bool
    has_busy_child: bool
    children: list[psutil.Process]
    gpu: GpuUse | None


class VitalsSampler:
    def __init__(
        self, stack_of: StackOf, stall_seconds: float = 5.0, hang_seconds: float = 60.0, gpus: Gpus | None = None
    ) -> None:
        self._stack_of, self._gpus = stack_of, gpus
        self._stall, self._hang = stall_seconds, hang_seconds
        self._histories: dict[str, _History] = {}
        self._passes: dict[str, PassHistory] = {}

    def sample(
        self, processes: Collection[Process], probed: Collection[int], starting: Collection[Process] = ()
    ) -> Mapping[str, Vitals]:
        """`processes` stand still while they serve, and those in `starting` have yet to serve.

        Reading /proc can block on a process in disk wait, so this stays off the thread that runs the rules.
        """
        now, by_key = time.monotonic(), {process.identity.key: process for process in (*processes, *starting)}
        in_a_start = {process.identity.key for process in starting}
        self._histories = {
            key: self._histories.get(key) or _History(now, now, process.device_finished)
            for key, process in by_key.items()
        }
        tree, found = _unwatched_children(probed) if by_key else {}, {}
        for key, process in by_key.items():
            history = self._histories[key]
            sample = self._take(process, history, tree, now)
            judge = self._in_a_start if key in in_a_start else self._while_serving
            found[key] = judge(process, history, sample)
        if any(vitals.is_stopped or vitals.state == Occupation.COMPILING for vitals in found.values()):
            for passes in self._passes.values():
                passes.forget_current()
        return found

    def _take(self, process: Process, history: _History, tree: _Tree, now: float) -> _Sample:
        state, usage, children = "unknown", None, list[psutil.Process]()
        if process.pid:
            with contextlib.suppress(psutil.Error):
                live = psutil.Process(process.pid)
                state, children = _state(live, history), list(_descendants(live.pid, tree))
                usage = _usage(live, children)
        pairs = zip(usage, history.usage, strict=True) if usage and history.usage else ()
        growth, least_cpu = _Usage(*(new - old for new, old in pairs)), LEAST_CPU_SHARE * (now - history.sampled)
        uses_cpu = growth.cpu > least_cpu if usage and history.usage else process.computed_at > history.sampled
        noted = self._stack_of(process)
        stack = noted[1] if noted and noted[0] >= process.progress else ()
        is_new = noted is not None and _is_new(noted[1], history.stacks)
        gpu = self._gpus.use_of(process) if self._gpus else None
        sample = _Sample(now, state, stack, is_new, growth, uses_cpu, growth.children_cpu > least_cpu, children, gpu)
        history.usage, history.sampled = usage, now
        if uses_cpu:
            history.used_cpu = now
        if gpu is GpuUse.WORKING:
            history.gpu_worked = now
        if history.device_finished != process.device_finished:
            history.device_finished, history.marked = process.device_finished, now
        if _compiles(sample):
            history.compiled = now
        return sample

    def _while_serving(self, process: Process, history: _History, sample: _Sample) -> Vitals:
        now, growth = sample.now, sample.growth
        moves_data = growth.io > _LEAST_IO_BYTES or abs(growth.memory) > _LEAST_MEMORY_BYTES
        is_outside_steps = process.task_since is not None or (process.is_engine and not process.identity.has_loop)
        computes = is_outside_steps and not process.busy and process.wait is None and _computes_beside_a_gpu(sample)
        deadline = self._deadline_of_pass(process, history, sample)
        is_in_long_pass = max(process.progress, history.marked) + self._stall < now < deadline
        if moves_data or computes or is_in_long_pass or sample.has_busy_child or sample.has_new_stack:
            history.last_work = now
        history.last_work = max(history.last_work, history.compiled, history.marked)
        return Vitals(
            self._occupation(history, sample),
            history.last_work,
            gpu=sample.gpu,
            computing_until=max(0.0, min(deadline, now + self._stall)),
            rdma_errors=self._gpus.rdma_errors_since(process.progress) if self._gpus and process.identity.gpu else {},
        )

    def _deadline_of_pass(self, process: Process, history: _History, sample: _Sample) -> float:
        """Until when the process counts as computing. A device mark that finishes is progress like any other."""
        if Vitals(sample.state, 0).is_stopped:
            return -math.inf
        sign = self._sign_of_pass(process, history, sample)
        if sign is None or not process.steps or process.task_since is not None:
            return history.marked + self._stall
        # By rank, so that it outlasts this stillness and a restart, and does not grow with them.
        rank = f"{process.identity.deployment} {process.name}"
        passes = self._passes.setdefault(rank, PassHistory(self._stall, self._hang))
        return max(history.marked + self._stall, passes.deadline(process, sign, history.marked, sample.now))

    def _sign_of_pass(self, process: Process, history: _History, sample: _Sample) -> Sign | None:
        runs_a_step = process.busy and process.wait is None
        if not (runs_a_step or process.device_is_behind or "device" in process.blind or not process.device_issued):
            return None  # its device marks show that the GPU has nothing of this process's to do
        if sample.gpu not in (None, GpuUse.IDLE):
            return Sign.MEMORY_ACTIVE if sample.now - history.gpu_worked < self._stall else Sign.SPINNING
        host_computes = runs_a_step and sample.now - history.used_cpu < _FRESH_SECONDS
        return Sign.UNKNOWN if host_computes or (sample.gpu is None and process.device_is_behind) else None

    def _in_a_start(self, process: Process, history: _History, sample: _Sample) -> Vitals:
        now, growth = sample.now, sample.growth
        is_script = process.identity.roles == ("frontend",) and not process.identity.port
        place = occupations.start_place(sample.stack, is_script=is_script, has_wait=process.wait is not None)
        is_probe_held_up = now - process.heartbeat > _FRESH_SECONDS  # by a call into C that keeps the GIL
        works = sample.has_busy_child or growth.children_io > LEAST_BYTES_IN_A_START
        if place in (None, StartPlace.EVENT_LOOP) or not place.is_wait:  # other waits poll, which is no work
            works |= growth.io > LEAST_BYTES_IN_A_START or growth.memory > _LEAST_MEMORY_BYTES_IN_A_START
            works |= sample.has_new_stack or _computes_beside_a_gpu(sample) or (is_probe_held_up and sample.uses_cpu)
            if not occupations.may_spin(sample.stack):
                history.last_work = max(history.last_work, process.computed_at)
        # Without a PID, only the probe sees work, and it sees none of a child's.
        is_hidden = sample.state == "unknown" and (is_probe_held_up or occupations.may_have_children(sample.stack))
        history.places.append(place)
        place = statistics.mode(reversed(history.places))  # a wait that polls is now and then caught elsewhere
        has_moved = len(history.places) > 1 and place is not history.place
        history.place = place
        if works or is_hidden or has_moved:
            history.last_work = now
        history.last_work = max(history.last_work, history.compiled)
        awaited = _awaited(process, sample) if place is StartPlace.CHILD else ()
        return Vitals(self._occupation(history, sample), history.last_work, start_place=place, awaited_children=awaited)

    def _occupation(self, history: _History, sample: _Sample) -> str:
        if Vitals(sample.state, 0).is_stopped:
            return sample.state
        if sample.now - history.compiled < self._stall:
            return Occupation.COMPILING
        if sample.state == psutil.STATUS_DISK_SLEEP:
            return sample.state
        if occupations.is_in_compiler(sample.stack):
            return Occupation.IN_COMPILER
        return Occupation.MEETING if occupations.is_meeting(sample.stack) else sample.state


def _is_new(stack: Stack, seen: set[int]) -> bool:
    """An endless loop soon runs out of new stacks, and a compiler does not. The first stack shows no movement."""
    path = hash(tuple((frame.function, frame.file) for frame in stack))
    is_new = bool(seen) and path not in seen
    if len(seen) < _MAX_STACKS:
        seen.add(path)
    return is_new


def _compiles(sample: _Sample) -> bool:
    if (sample.uses_cpu or sample.has_busy_child) and occupations.runs_compiler(sample.stack):
        return True
    runs_one = (occupations.is_compiler(unless_gone(child.name, "")) for child in sample.children)
    return sample.has_busy_child and (occupations.awaits_child(sample.stack) or any(runs_one))


def _computes_beside_a_gpu(sample: _Sample) -> bool:
    """In one long call into C, the probe cannot tell work from a wait for the GPU. Nobody waits for an idle GPU."""
    is_at_work = sample.gpu is GpuUse.WORKING or (sample.gpu is GpuUse.IDLE and sample.uses_cpu)
    return is_at_work and not occupations.is_meeting(sample.stack)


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


def _unwatched_children(probed: Collection[int]) -> _Tree:
    """By their parent's PID. An autostarted sidecar may itself be a child of vLLM's, and its work is not vLLM's."""
    tree, left_out = defaultdict(list), {*probed, os.getpid()}
    for pid in set(psutil.pids()) - left_out:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            tree[process.ppid()].append(process)
    return dict(tree)


def _descendants(pid: int, tree: _Tree) -> Iterator[psutil.Process]:
    for child in tree.get(pid, ()):
        if not occupations.is_ray_daemon(" ".join(_command(child))):
            yield child
        yield from _descendants(child.pid, tree)


def _awaited(parent: Process, sample: _Sample) -> tuple[int, ...]:
    commands = {child.pid: _command(child) for child in sample.children if unless_gone(child.ppid, 0) == parent.pid}
    return tuple(sorted(pid for pid, command in commands.items() if occupations.is_awaited(command, sample.stack)))


def _usage(process: psutil.Process, descendants: list[psutil.Process]) -> _Usage:
    """A process's times include those of the children that it has reaped."""
    times = process.cpu_times()
    below = sum(sum(unless_gone(child.cpu_times, ())[:4]) for child in descendants)
    return _Usage(
        cpu=times.user + times.system,
        io=_io_bytes(process),
        memory=process.memory_info().rss,
        children_cpu=times.children_user + times.children_system + below,
        children_io=sum(map(_io_bytes, descendants)),
    )


def _io_bytes(process: psutil.Process) -> int:
    try:
        io = process.io_counters()
    except (psutil.Error, AttributeError):
        return 0
    return io.read_chars + io.write_chars + io.read_bytes


def _command(process: psutil.Process) -> list[str]:
    return unless_gone(process.cmdline, list[str]())


def unless_gone(query: Callable[[], _Answer], if_gone: _Default) -> _Answer | _Default:
    try:
        return query()
    except psutil.Error:
        return if_gone
