"""The wait-for graph over groups, sends and queues has a cycle."""

import graphlib
import math
from collections.abc import Iterator

from stallscope.model.finding import Divergence, Verdict
from stallscope.model.snapshot import Operation, WaitKind
from stallscope.rules import causes, messages
from stallscope.rules.context import HISTORY_SECONDS, Cause, RuleContext
from stallscope.rules.divergence import comparable

# NCCL's Work.wait returns at once, so a wait that young may be a thread that merely lost its CPU.
_LEAST_WAIT_SECONDS = 0.2
_MAX_TOLD = 6


def find(context: RuleContext) -> Iterator[Cause]:
    held = {name for name in context.graph.waits if _is_held(context, name)}
    if len(held) < 2:
        return
    firm = {name: [e.target for e in context.graph.edges[name] if e.firm and e.target in held] for name in sorted(held)}
    try:
        graphlib.TopologicalSorter(firm).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][:0:-1]
        # Each wait on another node must have been seen after the last of them all began.
        last = max(context.graph.waits[name].since for name in cycle)
        seen = [at for name in cycle if (at := context.now.by_name[name].seen) is not None]
        if all(at >= last for at in seen):
            cause = _deadlock(context, cycle)
            is_settled = cause.finding.divergence is None or cause.finding.divergence.departure is not None
            if is_settled or not seen or context.age(last) >= HISTORY_SECONDS:
                yield cause


def _is_held(context: RuleContext, name: str) -> bool:
    """Processes are read one after another, so only waits that two readings show were all there at one moment."""
    wait, process = context.graph.waits[name], context.now.by_name[name]
    if min(context.now.taken, context.graph.ended_at) - wait.since < _LEAST_WAIT_SECONDS:
        return False
    if not process.alive:
        return context.graph.ended_at < math.inf  # the journal of a dead process no longer changes
    if process.seen is not None:
        return process.seen - wait.since >= _LEAST_WAIT_SECONDS
    earlier = context.before.by_name.get(name) if context.before else None
    return earlier is not None and wait in (earlier.wait, earlier.broken_wait)


def _deadlock(context: RuleContext, cycle: list[str]) -> Cause:
    processes, waits = context.now.by_name, context.graph.waits
    start = next((i for i, name in enumerate(cycle) if waits[name].kind is WaitKind.COLLECTIVE), 0)
    cycle = cycle[start:] + cycle[:start]
    told = [
        f"{name} waits for {following} {messages.waiting_place(processes[name], waits[name])}"
        for name, following in zip(cycle, (*cycle[1:], cycle[0]), strict=True)
    ]
    summary = (
        "These processes wait for each other: "
        f"{'; '.join(told[:_MAX_TOLD])}{'; and so on' if len(told) > _MAX_TOLD else ''}."
    )
    blamed, divergence = _blame(context, cycle)
    return causes.proof(
        context,
        Verdict.DEADLOCK,
        at=max(waits[name].since for name in cycle),
        summary=summary + messages.departure(blamed, divergence.departure if divergence else None),
        blamed=blamed,
        waiting=(name for name in waits if context.graph.edges[name]),
        divergence=divergence,
    )


def _blame(context: RuleContext, cycle: list[str]) -> tuple[tuple[str, ...], Divergence | None]:
    """The culprits, by the group in the cycle whose history shows them best."""
    waits, found = context.graph.waits, []
    for group, number in {
        (waits[n].target, waits[n].number): None for n in cycle if waits[n].kind is WaitKind.COLLECTIVE
    }:
        members = comparable(context.now.groups[group or ""])
        operations: dict[str, Operation | None] = {
            m.process.name: m.side.at(number) for m in members if m.has_issued(number) or m.process.name in waits
        }
        found.append(causes.divergence_of(members, number, operations))
    if found:
        return min(found, key=lambda each: (each[1].departure is None, len(each[0])))
    idle = tuple(name for name in cycle if context.graph.is_idle(context.now.by_name[name]))
    return idle or tuple(name for name in cycle if context.now.by_name[name].is_worker), None
