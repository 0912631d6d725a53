"""The wait-for graph. A wait is an edge only to a process that has not begun what is waited for."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from stallscope.model.snapshot import Channel, Deployment, Member, Process, Wait, WaitKind
from stallscope.rules import stops
from stallscope.rules.activity import Activity, is_idle
from stallscope.rules.divergence import comparable

NEED_EVERYONE = frozenset(
    {"all_reduce", "all_gather", "all_gatherv", "reduce_scatter", "reduce_scatterv", "barrier", "dispatch", "combine"}
)
_FROM_ROOT = frozenset({"broadcast", "broadcast_object", "scatter"})
_TO_ROOT = frozenset({"gather", "reduce"})


class Edge(NamedTuple):
    target: str
    firm: bool
    """The wait cannot end until the target acts. Only such edges make a proof."""


class Graph:
    def __init__(self, deployment: Deployment, activities: Mapping[str, Activity]) -> None:
        self._deployment, self._activities = deployment, activities
        self.ended_at = stops.first_ending(deployment)
        self.waits = {p.name: wait for p in deployment.core if (wait := self._wait_of(p))}
        self._behind: dict[tuple[str, int], list[Member]] = {}

    def _wait_of(self, process: Process) -> Wait | None:
        """Once a shutdown has begun, what counts is what each process waited for before it."""
        if self.ended_at == math.inf:
            return process.wait
        return next((wait for wait in (process.broken_wait, process.wait) if wait and wait.since < self.ended_at), None)

    @cached_property
    def edges(self) -> dict[str, tuple[Edge, ...]]:
        return {process.name: tuple(self._edges_of(process)) for process in self._deployment.core}

    @cached_property
    def _writers(self) -> dict[str, tuple[tuple[Process, Channel], ...]]:
        return {key: tuple(end for end in ends if end[1].writes) for key, ends in self._deployment.channels.items()}

    def is_idle(self, process: Process) -> bool:
        """It waits to be given work."""
        return is_idle(process, self.waits.get(process.name))

    def sinks(self, start: str) -> set[str]:
        """The processes at the ends of the chains of waits that begin at `start`."""
        found, seen, stack = set(), {start}, [start]
        while stack:
            process = self._deployment.by_name[stack.pop()]
            targets = [edge.target for edge in self.edges[process.name]]
            if not targets or process.is_stopped or self._ends_chain(process, start):
                found.add(process.name)
                continue
            stack += (target for target in targets if target not in seen)
            seen.update(targets)
        return found

    def _ends_chain(self, process: Process, start: str) -> bool:
        """An idle worker ends the chain unless its own engine is what holds it up."""
        if process.name == start or not self.is_idle(process):
            return False
        same_engine = process.identity.replica == self._deployment.by_name[start].identity.replica
        engines = [self._deployment.by_name[edge.target] for edge in self.edges[process.name]]
        return same_engine and not any(
            engine.is_stopped or self._activities[engine.name].has_step for engine in engines
        )

    def _edges_of(self, process: Process) -> Iterator[Edge]:
        wait = self.waits.get(process.name)
        if wait is None or (process.owes_reply and self.is_idle(process)):
            if self._activities[process.name].has_step or wait is not None:
                yield from self.laggards(process)
        elif wait.kind is WaitKind.COLLECTIVE:
            yield from self._to_members(process, wait)
        elif wait.kind is WaitKind.RENDEZVOUS:
            absent = (p for p in self._deployment.core if p.is_worker and not p.groups and p.name not in self.waits)
            yield from (Edge(each.name, firm=False) for each in absent)
        else:
            yield from self._to_other_end(process, wait)

    def _members_behind(self, group: str, number: int) -> list[Member]:
        if (group, number) not in self._behind:
            members = self._deployment.groups[group]
            trusted = {member.process.name for member in comparable(members)}
            behind = [m for m in members if not m.has_issued(number) and m.process.name in trusted]
            self._behind[group, number] = behind
        return self._behind[group, number]

    def laggards(self, process: Process) -> Iterator[Edge]:
        """A host that blocks where no hook sees it most likely waits for whoever has not matched its operations."""
        for side in process.groups:
            if side.id is not None and Member(process, side).has_issued(side.issued):
                yield from (Edge(m.process.name, firm=False) for m in self._members_behind(side.id, side.issued))

    def _to_members(self, process: Process, wait: Wait) -> Iterator[Edge]:
        if (side := process.group(wait.target)) is None or side.id is None:
            return
        operation = side.at(wait.number)
        kind, root = (operation.call.kind, operation.call.root) if operation else (None, None)
        behind = self._members_behind(side.id, wait.number)
        if kind in _FROM_ROOT and side.position != root:
            behind = [member for member in behind if member.side.position == root] or behind
        for member in behind:
            needed = (
                kind in NEED_EVERYONE
                or (kind in _FROM_ROOT and member.side.position == root)
                or (kind in _TO_ROOT and side.position == root)
            )
            yield Edge(member.process.name, firm=needed and _is_firm(process, wait, member.process))

    def _to_other_end(self, process: Process, wait: Wait) -> Iterator[Edge]:
        ends = self._deployment.channels.get(wait.target or "", ())
        if len(ends) == 1 and (own := ends[0][1]).peer:  # the peer has never sent or received in this direction
            group, position = own.peer
            unused = Channel(own.id, writes=not own.writes, begun=0, passed=0, peer=own.peer)
            ends = tuple((m.process, unused) for m in self._deployment.groups[group] if m.side.position == position)
        elif wait.kind is WaitKind.READ:
            ends = self._writers.get(wait.target or "", ())
        for other, end in ends:
            if wait.kind is WaitKind.READ and end.writes and end.passed < wait.number:
                firm = end.begun < wait.number and not end.background and _is_firm(process, wait, other)
                yield Edge(other.name, firm)
            elif wait.kind is WaitKind.WRITE and not end.writes and end.passed < wait.number - end.is_queue:
                yield Edge(other.name, firm=False)


def _is_firm(waiter: Process, wait: Wait, target: Process) -> bool:
    unsure = {"operations", "queues"}
    return wait.blocking and target.steady and not waiter.is_stopped and not unsure & (waiter.blind | target.blind)
