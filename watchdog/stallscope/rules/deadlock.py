"""The wait-for graph over groups, sends and queues has a cycle."""

import graphlib
import math
from collections.abc import Iterator

from stallscope.model.finding import Divergence, Verdict
from stallscope.model.snapshot import Operation, WaitKind
from stallscope.rules import partings, reporting, wording
from stallscope.rules.scene import HISTORY_SECONDS, Cause, Scene

# NCCL's Work.wait returns at once, so a wait that young may be a thread that merely lost its CPU.
_LEAST_WAIT_SECONDS = 0.2
_MAX_TOLD = 6


def find(scene: Scene) -> Iterator[Cause]:
    held = {name for name in scene.graph.waits if _is_held(scene, name)}
    if len(held) < 2:
        return
    firm = {name: [e.target for e in scene.graph.edges[name] if e.firm and e.target in held] for name in sorted(held)}
    try:
        graphlib.TopologicalSorter(firm).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][:0:-1]
        # Each wait on another node must have been seen after the last of them all began.
        last = max(scene.graph.waits[name].since for name in cycle)
        seen = [at for name in cycle if (at := scene.now.by_name[name].seen) is not None]
        if all(at >= last for at in seen):
            cause = _deadlock(scene, cycle)
            is_settled = cause.finding.divergence is None or cause.finding.divergence.departure is not None
            if is_settled or not seen or scene.age(last) >= HISTORY_SECONDS:
                yield cause


def _is_held(scene: Scene, name: str) -> bool:
    """Processes are read one after another, so only waits that two readings show were all there at one moment."""
    wait, process = scene.graph.waits[name], scene.now.by_name[name]
    if min(scene.now.taken, scene.graph.ended_at) - wait.since < _LEAST_WAIT_SECONDS:
        return False
    if not process.alive:
        return scene.graph.ended_at < math.inf  # the journal of a dead process no longer changes
    if process.seen is not None:
        return process.seen - wait.since >= _LEAST_WAIT_SECONDS
    earlier = scene.before.by_name.get(name) if scene.before else None
    return earlier is not None and wait in (earlier.wait, earlier.broken_wait)


def _deadlock(scene: Scene, cycle: list[str]) -> Cause:
    processes, waits = scene.now.by_name, scene.graph.waits
    start = next((i for i, name in enumerate(cycle) if waits[name].kind is WaitKind.COLLECTIVE), 0)
    cycle = cycle[start:] + cycle[:start]
    told = [
        f"{name} waits for {following} {wording.waiting_place(processes[name], waits[name])}"
        for name, following in zip(cycle, (*cycle[1:], cycle[0]), strict=True)
    ]
    summary = f"A cycle of waits: {'; '.join(told[:_MAX_TOLD])}{'; and so on' if len(told) > _MAX_TOLD else ''}."
    blamed, divergence = _blame(scene, cycle)
    return reporting.cause(
        scene,
        Verdict.DEADLOCK,
        at=max(waits[name].since for name in cycle),
        summary=summary + wording.departure(blamed, divergence.departure if divergence else None),
        blamed=blamed,
        waiting=(name for name in waits if scene.graph.edges[name]),
        divergence=divergence,
    )


def _blame(scene: Scene, cycle: list[str]) -> tuple[tuple[str, ...], Divergence | None]:
    """Of the groups in the cycle, the one whose history best tells who is at fault."""
    waits, found = scene.graph.waits, []
    for group, number in {
        (waits[n].target, waits[n].number): None for n in cycle if waits[n].kind is WaitKind.COLLECTIVE
    }:
        members = partings.comparable(scene.now.groups[group or ""])
        operations: dict[str, Operation | None] = {
            process.name: side.at(number) for process, side in members if side.issued >= number or process.name in waits
        }
        found.append(reporting.divergence_of(members, number, operations))
    if found:
        return min(found, key=lambda each: (each[1].departure is None, len(each[0])))
    idle = tuple(name for name in cycle if scene.graph.is_idle(scene.now.by_name[name]))
    return idle or tuple(name for name in cycle if scene.now.by_name[name].is_worker), None
