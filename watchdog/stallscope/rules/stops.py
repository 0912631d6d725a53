"""Tells a deliberate stop from the shutdown that follows a crash."""

import math
from collections.abc import Iterator

from stallscope.model.snapshot import Deployment, Mark, Process

# A signal to a whole process group reaches each handler at its own pace.
SAME_SIGNAL_SECONDS = 1.0
# Under async scheduling a worker opens further steps before it is held up by one that went wrong, but fewer than these.
RUN_AHEAD_STEPS = 4


def deliberate_stop(deployment: Deployment, launch: str | None = None) -> float:
    """When someone asked for a stop; infinity if nobody has. A script that exits stops only its own `launch`."""
    return min((mark.at for _, mark in _deliberate(deployment, launch)), default=math.inf)


def first_ending(deployment: Deployment) -> float:
    """When waits began to be cut short, by a stop, a crash or a timeout."""
    marks = (mark for process in deployment.processes for mark in process.marks if _cuts_waits_short(process, mark))
    return min((mark.at for mark in marks), default=math.inf)


def _cuts_waits_short(process: Process, mark: Mark) -> bool:
    if mark.cause != "raise":
        return True
    return mark.in_wait and sum(step.opened > mark.at for step in process.steps[-RUN_AHEAD_STEPS:]) < RUN_AHEAD_STEPS


def _deliberate(deployment: Deployment, launch: str | None) -> Iterator[tuple[Process, Mark]]:
    for process in deployment.processes:
        for mark in process.marks:
            if mark.cause == "signal":
                if mark.by_sidecar or _can_stop_others(process) or _reached_everyone(deployment, mark):
                    yield process, mark
            elif mark.cause != "raise" and process.identity.root and launch in (None, process.identity.launch):
                yield process, mark


def _can_stop_others(process: Process) -> bool:
    return process.identity.root or process.is_engine or not process.is_worker


def _reached_everyone(deployment: Deployment, signal: Mark) -> bool:
    """A signal to a worker alone makes vLLM tear down, and only then send signals of its own, never to its root."""
    parents = filter(_can_stop_others, deployment.processes)
    deadline = signal.at + SAME_SIGNAL_SECONDS
    soon = [(mark, process) for process in parents for mark in process.marks if mark.at <= deadline]
    if any(mark.cause == "signal" and process.identity.root for mark, process in soon):
        return True
    first = min(soon, key=lambda each: each[0].at, default=None)
    return first is not None and _may_be_a_signal(*first)


def _may_be_a_signal(mark: Mark, process: Process) -> bool:
    """A front end with handlers of its own shows a signal only by tearing down before its engines do."""
    is_front_end = not process.is_engine and not process.is_worker
    return mark.cause == "signal" or (mark.cause == "teardown" and is_front_end and not mark.marks_signals)
