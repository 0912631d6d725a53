"""A worker or engine core died, or raised in a step, before any deliberate stop."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stallscope.model.finding import Failure, Finding, Verdict
from stallscope.model.links import linked_to
from stallscope.model.snapshot import Mark, Process
from stallscope.rules import causes, coverage, messages, outlived, stops
from stallscope.rules.context import Cause, Effect, RuleContext

_BEAT_SECONDS = 0.3
_TOGETHER_SECONDS = 1.5
_JOINT_DEATH_ADVICE = (
    "The cause is outside vLLM. Look for OOMKilled in the container's state, the out-of-memory killer in `dmesg`, a "
    "SIGKILL from its supervisor, or a reboot of the node. Then restart the deployment."
)


def find(context: RuleContext) -> Iterator[Cause]:
    processes = context.now.processes
    if not context.now.core or all(process.alive and not process.marks for process in processes):
        return
    if any("stops" in process.blind for process in processes) or context.may_lack_a_stop:
        return
    if _died_together(context):
        yield _joint_death(context)
        return
    vanished = [process for process in processes if _vanished(context, process)]
    failures = sorted(
        ((mark, process) for process in context.now.core if (mark := _own_failure(context, process))),
        # Where the times are not known, the first to fail is the one that saw the most others alive.
        key=lambda failure: (failure[0].at, -len(failure[0].alive or ())),
    )
    if failures:
        vanished = [process for process in vanished if not _was_alive(process, *failures[0])]
    # Another node may have been stopped on purpose since it was last read.
    times = [*(process.heartbeat + _BEAT_SECONDS for process in vanished), *(mark.at for mark, _ in failures[:1])]
    if any(process.alive and process.seen and process.seen < min(times, default=0) for process in processes):
        return
    if vanished:
        last_seen = max(process.heartbeat for process in vanished) + _BEAT_SECONDS
        if context.age(last_seen) < _BEAT_SECONDS and any(map(_may_be_ending_actor, processes)):
            return
        is_core = any(process.is_worker or process.is_engine for process in vanished)
        yield _death(
            context, vanished, not is_core and outlived.failure(context.now.core, last_seen, context.activities)
        )
    elif failures:
        mark, process = failures[0]
        served_on = process.alive and outlived.failure(
            linked_to(context.now, [process.name]), mark.at, context.activities
        )
        yield _failure(context, failures, served_on)


def effect(context: RuleContext, finding: Finding) -> Effect:
    dead = [process for process in context.now.processes if not process.alive]
    if context.now.was_terminated:  # what our own kill ended did not crash
        dead = [p for p in dead if p.name in finding.culprits and not any(mark.by_sidecar for mark in p.marks)]
    if not dead:
        return causes.effect_of_proof(context, finding)
    # After a death vLLM shuts down by itself, and is given the time to.
    return causes.effect_of_proof(context, finding, context.limits.stall_seconds)._replace(has_crashed=True)


def _died_together(context: RuleContext) -> bool:
    """The kernel kills a container's processes one by one, so the last may still have seen the first die."""
    processes = context.now.processes
    if context.now.is_alive or len(processes) < 2 or not any(p.identity.root and not p.marks for p in processes):
        return False
    marks = [mark for process in processes for mark in process.marks]
    times = [*(process.heartbeat for process in processes), *(mark.at for mark in marks)]
    saw_only_deaths = all(mark.cause == "teardown" or mark.in_wait for mark in marks)
    return saw_only_deaths and max(times) - min(times) <= _TOGETHER_SECONDS


def _joint_death(context: RuleContext) -> Cause:
    summary = (
        f"All {len(context.now.processes)} processes died together, with no exception and no stop signal, "
        "as when a container runs out of memory or is killed."
    )
    cause = _proof(context, Failure("died"), math.inf, summary, (), is_outlived=False)
    return cause._replace(finding=replace(cause.finding, advice=_JOINT_DEATH_ADVICE))


def _may_be_ending_actor(process: Process) -> bool:
    """Ray kills an actor's children a moment before the actor."""
    return process.alive and process.identity.root and process.identity.is_ray_actor and not process.marks


def _was_alive(process: Process, mark: Mark, marker: Process) -> bool:
    if process.origin != marker.origin:  # a mark lists only the processes of its own node
        follows_a_death = mark.cause == "teardown" or mark.in_wait
        return process.heartbeat + (0 if follows_a_death else _BEAT_SECONDS) >= mark.at
    if mark.dead is not None:
        return process.identity.key not in mark.dead
    return mark.alive is None or process.identity.key in mark.alive or process.identity.started > mark.at


def _vanished(context: RuleContext, process: Process) -> bool:
    """It died with no mark of its own, and before any other process had begun to shut it down."""
    if process.alive or process.marks:
        return False
    return not any(
        _was_alive(process, mark, other)
        for other in context.now.processes
        for mark in other.marks
        if not mark.by_sidecar  # a sidecar marks each process that it kills
        if mark.cause == "teardown" or (mark.cause != "raise" and other.identity.launch == process.identity.launch)
    )


def _own_failure(context: RuleContext, process: Process) -> Mark | None:
    first = min(process.marks, key=lambda mark: mark.at, default=None)
    if first is None or first.at >= stops.deliberate_stop(context.now, process.identity.launch):
        return None
    if first.cause == "raise":
        return first
    # The same signal may yet turn out to have reached the others.
    is_settled = context.age(first.at) > stops.SAME_SIGNAL_SECONDS or not context.now.is_alive
    return first if is_settled and not process.alive else None


def _death(context: RuleContext, vanished: list[Process], is_outlived: bool) -> Cause:
    names = [process.name for process in vanished]
    first = vanished[0]
    where = f"after opening step {first.steps[-1].serial}" if first.steps else f"while {first.phase}"
    when = f" {where}" if len(names) == 1 and first.is_worker else ""
    summary = (
        f"{messages.names(names)} died{when}, with no exception and no stop signal. The cause is a kill or a crash in "
        "native code."
    )
    # It comes last among the causes, since a death causes no divergence, while gloo aborts on one.
    return _proof(context, Failure("died"), math.inf, summary, names, is_outlived)


def _failure(context: RuleContext, failures: list[tuple[Mark, Process]], is_outlived: bool) -> Cause:
    mark, process = failures[0]
    blamed = [
        other.name
        for each, other in failures
        if (each.cause, each.error, each.site) == (mark.cause, mark.error, mark.site)
    ]
    if mark.in_wait and process.broken_wait:
        blamed = sorted(context.graph.sinks(process.name)) or [process.name]
        held_up = "" if blamed == [process.name] else f", held up by {messages.names(blamed)}"
        if not held_up and coverage.lacks_members(context.now):
            blamed, held_up = [], ", for a rank that stallscope cannot see"
        waited = messages.waiting_place(process, process.broken_wait)
        summary = f"{process.name} raised {mark.error} as it waited {waited}{held_up}."
        failure = Failure("raised", mark.error)
    elif mark.cause == "raise":
        where = f" in {messages.site(mark.site)}" if mark.site else ""
        summary = f"{messages.names(blamed)} raised {mark.error}{where}."
        failure = Failure("raised", mark.error, mark.site[:2])
    else:
        blamed, failure = [process.name], Failure("exited")
        how = (
            "on a signal that no other process got"
            if mark.cause == "signal"
            else ("although nobody had asked it to stop")
        )
        summary = f"{process.name} exited {how}."
    return _proof(context, failure, mark.at, summary, blamed, is_outlived)


def _proof(
    context: RuleContext, failure: Failure, at: float, summary: str, blamed: Sequence[str], is_outlived: bool
) -> Cause:
    living = (process for process in context.now.core if process.alive)
    return causes.proof(
        context,
        Verdict.RANK_FAILED,
        at=at,
        summary=summary,
        blamed=blamed,
        waiting=(p.name for p in living if p.name in context.graph.waits and not context.graph.is_idle(p)),
        failure=failure,
        outlived=is_outlived,
        effect=effect,
    )
