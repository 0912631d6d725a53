"""A worker or engine core died, or raised in a step, before any deliberate stop."""

import math
from collections.abc import Iterator

from stallscope.model.finding import Verdict
from stallscope.model.links import linked_to
from stallscope.model.snapshot import Mark, Process
from stallscope.rules import coverage, outlived, reporting, stops, wording
from stallscope.rules.scene import Cause, Scene

_BEAT_SECONDS = 0.3


def find(scene: Scene) -> Iterator[Cause]:
    processes = scene.now.processes
    if not scene.now.core or all(process.alive and not process.marks for process in processes):
        return
    if any("stops" in process.blind for process in processes):
        return
    if not scene.now.is_alive and coverage.lacks_journals(scene.now):
        return  # the mark of a deliberate stop may have been in a journal that is gone
    vanished = [process for process in processes if _vanished(scene, process)]
    failures = sorted(
        ((mark, process) for process in scene.now.core if (mark := _own_failure(scene, process))),
        key=lambda failure: failure[0].at,
    )
    if failures:
        vanished = [process for process in vanished if not _was_alive(process, *failures[0])]
    # Another node may have been stopped on purpose since it was last read.
    times = [*(process.heartbeat + _BEAT_SECONDS for process in vanished), *(mark.at for mark, _ in failures[:1])]
    if any(process.alive and process.seen and process.seen < min(times, default=0) for process in processes):
        return
    if vanished:
        last_seen = max(process.heartbeat for process in vanished) + _BEAT_SECONDS
        is_core = any(process.is_worker or process.is_engine for process in vanished)
        yield _death(scene, vanished).outlived_if(not is_core and outlived.failure(scene.now.core, last_seen))
    elif failures:
        mark, process = failures[0]
        served_on = process.alive and outlived.failure(linked_to(scene.now, [process.name]), mark.at)
        yield _failure(scene, failures).outlived_if(served_on)


def _was_alive(process: Process, mark: Mark, marker: Process) -> bool:
    if process.origin != marker.origin:  # a roll call covers one node
        follows_a_death = mark.cause == "teardown" or mark.in_wait
        return process.heartbeat + (0 if follows_a_death else _BEAT_SECONDS) >= mark.at
    if mark.dead is not None:
        return process.identity.key not in mark.dead
    return mark.alive is None or process.identity.key in mark.alive or process.identity.started > mark.at


def _vanished(scene: Scene, process: Process) -> bool:
    """It died without a word, and before anyone began to end it. A peer's end says nothing of its own."""
    if process.alive or process.marks:
        return False
    return not any(
        _was_alive(process, mark, other)
        for other in scene.now.processes
        for mark in other.marks
        if not mark.by_sidecar  # a sidecar marks each process that it kills
        if mark.cause == "teardown" or (mark.cause != "raise" and other.identity.launch == process.identity.launch)
    )


def _own_failure(scene: Scene, process: Process) -> Mark | None:
    first = min(process.marks, key=lambda mark: mark.at, default=None)
    if first is None or first.at >= stops.deliberate_stop(scene.now, process.identity.launch):
        return None
    if first.cause == "raise":
        return first
    # The same signal may yet turn out to have reached the others.
    is_settled = scene.age(first.at) > stops.SAME_SIGNAL_SECONDS or not scene.now.is_alive
    return first if is_settled and not process.alive else None


def _death(scene: Scene, vanished: list[Process]) -> Cause:
    names = [process.name for process in vanished]
    first = vanished[0]
    where = f"after opening step {first.steps[-1].serial}" if first.steps else f"while {first.phase}"
    when = f" {where}" if len(names) == 1 and first.is_worker else ""
    return reporting.cause(
        scene,
        Verdict.RANK_FAILED,
        at=math.inf,  # a death causes no divergence, while gloo aborts on one
        summary=f"{wording.names(names)} died{when}, with no exception and no stop signal: killed, or a native crash.",
        blamed=names,
        waiting=_waiting(scene),
    )


def _failure(scene: Scene, failures: list[tuple[Mark, Process]]) -> Cause:
    mark, process = failures[0]
    blamed = [
        other.name
        for each, other in failures
        if (each.cause, each.error, each.site) == (mark.cause, mark.error, mark.site)
    ]
    if mark.in_wait and process.broken_wait:
        blamed = sorted(scene.graph.sinks(process.name)) or [process.name]
        held_up = "" if blamed == [process.name] else f", held up by {wording.names(blamed)}"
        if not held_up and coverage.lacks_members(scene.now):
            blamed, held_up = [], ", for a rank that is not in sight"
        waited = wording.waiting_place(process, process.broken_wait)
        summary = f"{process.name} raised {mark.error} as it waited {waited}{held_up}."
    elif mark.cause == "raise":
        where = f" in {wording.site(mark.site)}" if mark.site else ""
        summary = f"{wording.names(blamed)} raised {mark.error}{where}."
    else:
        blamed = [process.name]
        how = "on a signal that no other process got" if mark.cause == "signal" else "though nobody had asked it to"
        summary = f"{process.name} exited {how}."
    return reporting.cause(
        scene, Verdict.RANK_FAILED, at=mark.at, summary=summary, blamed=blamed, waiting=_waiting(scene)
    )


def _waiting(scene: Scene) -> list[str]:
    return [p.name for p in scene.now.core if p.alive and p.name in scene.graph.waits and not scene.graph.is_idle(p)]
