"""What each process is doing, worked out once for each reading. Rules ask this, and not a process's own counters."""

import enum
import math
from functools import partial
from typing import NamedTuple

from stallscope.model.snapshot import Deployment, GpuUse, Membership, Occupation, Process, Wait, WaitKind

_BRIEF_RPC_SECONDS = 0.5
_PHASE_OF_RPC = {"sleep": "sleeping", "wake_up": "waking"}


class Doing(enum.Enum):
    """For a process that is dead or stopped, this is what it was doing last."""

    IDLE = enum.auto()
    """It has no work, or waits to be given some."""
    WAITING = enum.auto()
    """It waits for a peer."""
    REPLYING = enum.auto()
    """A worker is back at its queue, and another of its threads has yet to send the last step's reply."""
    IN_STEP = enum.auto()
    ON_DEVICE = enum.auto()
    """The host has left the step, and the GPU has not finished it."""
    IN_RPC = enum.auto()
    """It runs an RPC that is no part of a step, such as a weight update."""
    IN_SCRIPT = enum.auto()
    """An engine in a script's own process is between two of that script's calls."""


class Activity(NamedTuple):
    doing: Doing
    since: float | None
    """When its wait began or its unfinished work last advanced. None if it has neither."""
    has_step: bool
    """It has a step unfinished, on the host or on the GPU. That is also so while it waits inside the step."""
    last_work: float
    """The last progress, or the last use of the CPU where that is a sign of work."""
    is_at_work: bool = False
    """It keeps others waiting for a good reason: it compiles, runs a long pass, or computes in an RPC or its script."""
    awaits_outsider: bool = False
    """It waits for a process that is no part of vLLM, such as a trainer."""
    awaits_unseen_worker: bool = False


class Activities(dict[str, Activity]):
    """By process name. Each is worked out when a rule first asks, which none does while the process keeps moving."""

    def __init__(self, now: Deployment, before: Deployment | None, stall_seconds: float, *, is_one_shot: bool) -> None:
        self._processes = now.by_name
        self._of = partial(of, now=now, before=before, stall_seconds=stall_seconds, is_one_shot=is_one_shot)

    def __missing__(self, name: str) -> Activity:
        return self.setdefault(name, self._of(self._processes[name]))


def of(
    process: Process, now: Deployment, before: Deployment | None, stall_seconds: float, *, is_one_shot: bool
) -> Activity:
    has_step, wait = process.runs_step, process.wait
    group = wait and _group_of_wait(process, wait)
    # It waits in one of vLLM's own groups or queues, and not in a group that a script or a trainer made.
    among_vllm = wait is not None and wait.kind is not WaitKind.RENDEZVOUS and (group is None or group.required)
    is_in_rpc = process.task_since is not None
    has_own_loop = process.identity.has_loop or not process.is_engine
    if not (has_own_loop or has_step or is_in_rpc or among_vllm or now.is_starting):
        doing = Doing.IN_SCRIPT
    elif wait and not is_idle(process, wait):
        doing = Doing.WAITING
    elif wait and process.owes_reply:
        doing = Doing.REPLYING
    elif not wait and (is_in_rpc or process.busy):
        doing = Doing.IN_RPC if is_in_rpc else Doing.IN_STEP
    else:
        doing = Doing.ON_DEVICE if process.device_is_behind else Doing.IDLE
    has_nothing = doing is Doing.IDLE or (doing is Doing.IN_SCRIPT and not wait)
    since = None if has_nothing else wait.since if wait else process.progress

    # vLLM's own waits may spin, and so may a step. Its vitals tell whether a step is a long pass.
    may_compute = is_in_rpc or doing is Doing.IN_SCRIPT
    computed = process.computed_at if may_compute and not among_vllm else -math.inf
    sampled = process.vitals.last_work if may_compute and process.vitals and not is_one_shot else -math.inf
    computes = (process.seen or now.taken) - max(computed, sampled) < stall_seconds
    if process.vitals:  # only a process that has been quiet has them
        computes = computes or _is_in_long_pass(process, now) or _compiles(process, now)
    return Activity(
        doing,
        since,
        has_step,
        last_work=max(process.progress, computed),
        is_at_work=computes and not (process.is_stopped or now.is_starting),
        awaits_outsider=not (among_vllm or process.is_stopped) and _awaits_outsider(process, group, now),
        awaits_unseen_worker=process.is_engine and _awaits_unseen_worker(process, now, before),
    )


def is_idle(process: Process, wait: Wait | None) -> bool:
    """Whether this is a worker's wait to be given work."""
    if wait is None or not process.is_worker:
        return False
    if wait.kind is WaitKind.READ:
        return any(channel.id == wait.target and channel.is_queue for channel in process.channels)
    # Between steps, V0's workers wait for the driver's next broadcast.
    operation = process.operation_of(wait)
    return operation is not None and operation.call.kind == "broadcast_object"


def phase(process: Process, now: Deployment) -> str:
    """The phase of the process's life, unless a compile, an RPC or a pause says more."""
    if not process.alive or now.is_starting:
        return process.phase
    if process.is_compiling:
        return "compiling"
    if process.task_since is not None and now.taken - process.task_since > _BRIEF_RPC_SECONDS:
        return _PHASE_OF_RPC.get(process.rpc or "", f"rpc:{process.rpc or 'other'}")
    return "paused" if process.paused and process.phase == "serving" else process.phase


def is_resting(process: Process) -> bool:
    """Whether it has been told not to serve: it sleeps, is paused, or is falling asleep or waking."""
    return process.phase != "serving" or process.paused or bool(process.task_since and process.rpc in _PHASE_OF_RPC)


def _is_in_long_pass(process: Process, now: Deployment) -> bool:
    """A GPU that waits in a collective for a peer's long pass, as an idle DP replica's does, is part of that pass."""

    def computes(member: Process) -> bool:
        return member.vitals is not None and member.vitals.computing_until > (member.seen or now.taken)

    if process.vitals is None or not (process.device_is_behind or process.vitals.gpu is GpuUse.SPINNING):
        return computes(process)
    peers = (member.process for side in process.groups if side.required for member in now.groups.get(side.id or "", ()))
    return computes(process) or any(map(computes, peers))


def _compiles(process: Process, now: Deployment) -> bool:
    """Ranks that share a cache take turns at its lock, so one that waits inside a compiler may wait for another."""
    is_in_compiler = process.vitals is not None and process.vitals.state == Occupation.IN_COMPILER
    return process.is_compiling or (is_in_compiler and any(other.is_compiling for other in now.core))


def _awaits_outsider(process: Process, group_of_wait: Membership | None, now: Deployment) -> bool:
    def has_outsiders(side: Membership) -> bool:
        return not side.required and len(now.groups.get(side.id or "", ())) < side.size

    if process.wait:
        return group_of_wait is None or has_outsiders(group_of_wait)
    if process.task_since is None:
        return False
    if process.vitals and process.vitals.state == Occupation.MEETING:
        return True
    # On a GPU the call returns at once, and the host blocks later, where no hook sees it.
    last = (side.at(side.issued) for side in process.groups if has_outsiders(side))
    queued = max([process.outside_at, *(operation.entered for operation in last if operation)])
    return process.identity.gpu is not None and queued >= process.progress


def _awaits_unseen_worker(engine: Process, now: Deployment, before: Deployment | None) -> bool:
    if engine.is_worker or engine.is_stopped:
        return False
    if engine.wait:
        ends = now.channels.get(engine.wait.target or "", ())
        is_alone = len(ends) == 1 and ends[0][1].is_queue
        return is_alone and len(now.workers_of(engine)) < int(engine.identity.config.get("world_size", 1))
    # Ray's compiled graph has no queue to wait on. An engine that waits for it no longer asks its scheduler.
    earlier = before.by_name.get(engine.name) if before else None
    is_held = earlier is not None and earlier.backlog.schedules == engine.backlog.schedules
    has_no_queue = engine.identity.has_loop and not engine.channels
    return is_held and has_no_queue and engine.backlog.requests > 0 and not now.workers_of(engine)


def _group_of_wait(process: Process, wait: Wait) -> Membership | None:
    if wait.kind is WaitKind.COLLECTIVE:
        return process.group(wait.target)
    pair = next((end.peer for end in process.channels if end.id == wait.target), None)
    return process.group(pair[0]) if pair else None
