"""Waits for a process that has no journal: a trainer, or a worker without the probe."""

from stallscope.model.snapshot import Membership, Occupation, Process, WaitKind
from stallscope.rules.context import RuleContext


def waits_among_vllm(process: Process) -> bool:
    """In one of vLLM's own groups or queues, and not in a group that a script or a trainer has made."""
    if process.wait is None or process.wait.kind is WaitKind.RENDEZVOUS:
        return False
    side = _group_of_wait(process)
    return side is None or side.required


def awaits_outsider(context: RuleContext, process: Process) -> bool:
    if process.observed or process.is_stopped or waits_among_vllm(process):
        return False
    if process.wait:
        side = _group_of_wait(process)
        return side is None or _has_outsiders(context, side)
    if process.task_since is None:
        return False
    if process.vitals and process.vitals.state == Occupation.MEETING:
        return True
    # On a GPU the call returns at once, and the host blocks later, where no hook sees it.
    last = (side.at(side.issued) for side in process.groups if _has_outsiders(context, side))
    queued = max([process.outside_at, *(operation.entered for operation in last if operation)])
    return process.identity.gpu is not None and queued >= process.progress


def awaits_unseen_worker(context: RuleContext, engine: Process) -> bool:
    if not engine.is_engine or engine.is_worker or engine.is_stopped or engine.observed:
        return False
    if engine.wait:
        ends = context.now.channels.get(engine.wait.target or "", ())
        is_alone = len(ends) == 1 and ends[0][1].is_queue
        return is_alone and len(context.now.workers_of(engine)) < int(engine.identity.config.get("world_size", 1))
    # Ray's compiled graph has no queue to wait on. An engine that waits for it no longer asks its scheduler.
    earlier = context.before.by_name.get(engine.name) if context.before else None
    is_held = earlier is not None and earlier.backlog.schedules == engine.backlog.schedules
    has_no_queue = engine.identity.has_loop and not engine.channels
    return is_held and has_no_queue and engine.backlog.requests > 0 and not context.now.workers_of(engine)


def _has_outsiders(context: RuleContext, side: Membership) -> bool:
    return not side.required and len(context.now.groups.get(side.id or "", ())) < side.size


def _group_of_wait(process: Process) -> Membership | None:
    if (wait := process.wait) is None or wait.kind is WaitKind.RENDEZVOUS:
        return None
    pair = next((end.peer for end in process.channels if end.id == wait.target), None)
    group = wait.target if wait.kind is WaitKind.COLLECTIVE else pair and pair[0]
    sides = [side for side in process.groups if side.id == group and (group or wait.kind is WaitKind.COLLECTIVE)]
    return sides[0] if sides else None
