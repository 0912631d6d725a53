"""What the suspicions share: who has been kept waiting, and by whom."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from stallscope.model.snapshot import Process
from stallscope.rules.activity import Doing
from stallscope.rules.context import RuleContext


class Stall(NamedTuple):
    since: float
    holders: tuple[Process, ...]
    """The processes that wait for nobody. There are none if all of those are seen at work."""
    waiting: tuple[str, ...]


def find(context: RuleContext) -> Stall | None:
    limit = context.limits.stall_seconds
    starts = {
        process.name: since
        for process in context.now.core
        if (since := _stuck_since(context, process))
        and min(context.now.taken, process.seen or math.inf) - since >= limit
    }
    if not starts:
        return None
    sinks: set[str] = set()
    # Members that wait for the same thing lead to the same holders.
    distinct = {
        (context.graph.edges[name] or name, context.now.by_name[name].identity.replica): name for name in starts
    }
    for name in distinct.values():
        sinks |= context.graph.sinks(name)
    quiet = [p for p in context.now.core if p.name in sinks and (p.is_stopped or context.quiet_for(p) >= limit)]
    if not quiet:
        return None
    quiet = [process for process in quiet if not context.activities[process.name].is_at_work]
    # One that waits in an operation that all have begun is held up by the transport, or by a peer that is frozen in it.
    holders = (
        [process for process in quiet if process.is_stopped]
        or [process for process in quiet if process.wait is None or context.graph.is_idle(process)]
        or quiet
    )
    return Stall(min(starts.values()), tuple(holders), tuple(starts))


def _stuck_since(context: RuleContext, process: Process) -> float | None:
    if not process.alive or (process.phase == "sleeping" and process.task_since is None):
        return None
    if process.is_stopped:
        return process.heartbeat
    earliest = min(process.progress, process.wait.since) if process.wait else process.progress
    if context.age(earliest) < context.limits.stall_seconds:
        return None
    activity = context.activities[process.name]
    if activity.doing in (Doing.WAITING, Doing.REPLYING):
        return activity.since
    if activity.doing is Doing.IN_SCRIPT or process.wait or context.now.is_starting:
        return None
    return process.progress if activity.awaits_unseen_worker else activity.since


class Held(NamedTuple):
    """A place on a request's way, outside the steps, at which it is held up."""

    since: float
    what: str


def held_hand_over(context: RuleContext, process: Process, described: Mapping[str, str]) -> Held | None:
    """The first of these hand-overs that the process's probe has seen held for as long as a stall."""
    found = (Held(since, what) for name, what in described.items() if (since := process.held_since(name)))
    return next((held for held in found if process.heartbeat - held.since >= context.limits.stall_seconds), None)


def frozen(context: RuleContext, process: Process) -> Held | None:
    """The probe's helper thread has not run, so no other Python thread of that process takes turns either.

    It counts only once its vitals have been sampled, since all look frozen in the first reading after a paused machine.
    """
    seconds = (process.seen or context.now.taken) - process.heartbeat
    if not process.hand_overs or process.vitals is None or seconds < context.limits.stall_seconds:
        return None
    return Held(process.heartbeat, "it is frozen, or one of its threads holds the GIL")
