"""What the suspicions share: who has been kept waiting, and by whom."""

import math
from typing import NamedTuple

from stallscope.model.snapshot import Process
from stallscope.rules import occupied, outsiders
from stallscope.rules.context import RuleContext
from stallscope.rules.waits import owes_reply


class Stall(NamedTuple):
    since: float
    holders: tuple[Process, ...]
    """Those that wait for nobody. There are none if all of those are seen at work."""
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
    quiet = [process for process in quiet if not occupied.is_at_work(context, process)]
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
    if occupied.is_with_its_script(context, process) and not outsiders.waits_among_vllm(process):
        return None
    if process.wait is not None and not (context.graph.is_idle(process) and not owes_reply(process)):
        return process.wait.since
    is_working = process.busy or process.device_is_behind or process.task_since is not None
    is_working = is_working or outsiders.awaits_unseen_worker(context, process)
    return process.progress if is_working and process.wait is None and not context.now.is_starting else None
