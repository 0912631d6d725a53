"""Where a request's way around the steps is held up."""

from collections.abc import Mapping
from typing import NamedTuple

from stallscope.model.snapshot import Process
from stallscope.rules.context import RuleContext


class Held(NamedTuple):
    since: float
    what: str


def first_held(context: RuleContext, process: Process, described: Mapping[str, str]) -> Held | None:
    """The first of these hand-overs that its probe has seen held for as long as a stall."""
    held = (Held(since, what) for name, what in described.items() if (since := process.held_since(name)))
    return next((each for each in held if process.heartbeat - each.since >= context.limits.stall_seconds), None)


def silent(context: RuleContext, process: Process) -> Held | None:
    """The probe's helper thread has not run, so no other Python thread of that process takes turns either.

    It counts only once its vitals have been sampled, since all look silent in the first reading after a paused machine.
    """
    seconds = (process.seen or context.now.taken) - process.heartbeat
    if not process.hand_overs or process.vitals is None or seconds < context.limits.stall_seconds:
        return None
    return Held(process.heartbeat, "it is frozen, or one of its threads holds the GIL")
