"""Two ranks stand still, and at one point of their paths each issued an operation in another group.

Each group's sequence may look right by itself. A host blocks behind a kernel where no hook sees it, perhaps steps
later, so there is no cycle of waits to find either.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from stallscope.model.finding import Verdict
from stallscope.model.snapshot import Member, Operation, Process
from stallscope.rules import causes, messages
from stallscope.rules.context import Cause, RuleContext
from stallscope.rules.divergence import comparable
from stallscope.rules.waits import NEED_EVERYONE
from stallscope_probe.journal.layout import C10D_DEVICE, HOST_TRANSPORTS, is_lockstep

# A replay is recorded one group after another, so for a moment a healthy rank may look crossed.
_STILL_SECONDS = 0.5


class _Issued(NamedTuple):
    member: Member
    operation: Operation

    @property
    def place(self) -> tuple[str | None, int]:
        return self.member.side.id, self.operation.number


def find(context: RuleContext) -> Iterator[Cause]:
    still = {process.name for process in context.now.core if _stands_still(context, process)}
    sides: dict[str, dict[str, Member]] = {name: {} for name in still}
    neighbours: dict[tuple[str, str], None] = {}
    for key, members in context.now.groups.items() if len(still) > 1 else ():
        if key not in context.differences and is_lockstep(members[0].side.name):
            present = {each.process.name: each for each in comparable(members) if each.process.name in still}
            neighbours |= dict.fromkeys(itertools.pairwise(present))
            for name, member in present.items():
                sides[name][key] = member
    for one, other in neighbours:
        shared = [(member, sides[other][key]) for key, member in sides[one].items() if key in sides[other]]
        used = [pair for pair in shared if any(each.side.issued for each in pair)]
        if len(used) > 1 and (fork := _fork(used)) and _is_proof(context, fork):
            yield _cause(context, fork)
            return


def _stands_still(context: RuleContext, process: Process) -> bool:
    is_quiet = context.quiet_for(process) >= _STILL_SECONDS and process.alive and process.steady
    return is_quiet and not process.is_stopped and context.activities[process.name].has_step


def _fork(groups: list[tuple[Member, Member]]) -> tuple[_Issued, _Issued] | None:
    """What each of two ranks issued where their orders first differ."""
    paths: tuple[list[_Issued], list[_Issued]] = [], []
    for pair in groups:
        common = min(member.side.issued for member in pair)
        for path, member in zip(paths, pair, strict=True):
            if member.side.issued > common and (alone := member.side.at(common + 1)):
                path.append(_Issued(member, alone))
        known = [{operation.number: operation for operation in member.side.operations} for member in pair]
        for number in range(common, 0, -1):
            one, other = (each.get(number) for each in known)
            if one is None or other is None or one.replayed or other.replayed:  # a replay keeps no order among groups
                break
            paths[0].append(_Issued(pair[0], one))
            paths[1].append(_Issued(pair[1], other))
    in_order = (sorted(path, key=lambda each: (each.operation.entered, each.operation.number)) for path in paths)
    return next(((one, other) for one, other in zip(*in_order, strict=False) if one.place != other.place), None)


def _is_proof(context: RuleContext, fork: tuple[_Issued, _Issued]) -> bool:
    """Two waits on the host are a cycle of waits. c10d gives each group a stream, so two of its own may cross."""
    transports = {issued.operation.call.transport for issued in fork}
    if transports <= HOST_TRANSPORTS or transports == {C10D_DEVICE}:
        return False
    is_in_time = max(issued.operation.entered for issued in fork) < min(context.stopped_at, context.graph.ended_at)
    return is_in_time and all(issued.operation.step and issued.operation.call.kind in NEED_EVERYONE for issued in fork)


def _cause(context: RuleContext, fork: tuple[_Issued, _Issued]) -> Cause:
    found, words = [], []
    for ((process, side), operation), other in (fork, fork[::-1]):
        members = comparable(context.now.groups[side.id or ""])
        operations = {member.process.name: member.side.at(operation.number) for member in members}
        found.append(causes.divergence_of(members, operation.number, operations | {other.member.process.name: None}))
        kind = messages.kind(operation.call.kind)
        words.append(f"{process.name} issued {kind} {operation.number} of group {side.name}")
    blamed, divergence = min(found, key=lambda each: len(each[0]))
    summary = f"{' where '.join(words)}, and each waits for the other."
    return causes.proof(
        context,
        Verdict.COLLECTIVE_MISMATCH,
        at=max(issued.operation.entered for issued in fork),
        summary=summary + messages.departure(blamed, divergence.departure),
        blamed=blamed,
        waiting=(name for side in divergence.sides for name in side.processes),
        divergence=divergence,
    )
