"""A proof says that ranks disagreed. Once all have finished steps since, it says nothing of a later wait."""

from collections.abc import Iterable, Mapping

from stallscope.model.snapshot import Member, Process
from stallscope.rules.activity import Activity, Doing
from stallscope.rules.divergence import Difference
from stallscope.rules.stops import RUN_AHEAD_STEPS

# A host that runs ahead of a stuck device soon blocks too. A step that opens later than this shows a working device.
_RUN_AHEAD_SECONDS = 1.0


def difference(found: Difference, activities: Mapping[str, Activity]) -> bool:
    return all(_is_past(member, found, activities[member.process.name]) for member in found.members)


def failure(processes: Iterable[Process], at: float, activities: Mapping[str, Activity]) -> bool:
    """Whether the workers have each run a whole step that no rank of their replica had begun at `at`."""
    workers, begun = [process for process in processes if process.is_worker], dict[int, int]()
    if _are_steps_apart(workers):
        return False
    for worker in workers:
        serials = (step.serial for step in worker.steps if step.opened <= at)
        begun[worker.identity.replica] = max([begun.get(worker.identity.replica, 0), *serials])
    firsts = [(p, next((step for step in p.steps if step.serial > begun[p.identity.replica]), None)) for p in workers]
    return bool(firsts) and all(
        step and _has_finished(process, activities[process.name], step.serial, step.opened) for process, step in firsts
    )


def _are_steps_apart(workers: Iterable[Process]) -> bool:
    """A TP rank that left a step before its first collective pairs each later step with its peers' step before it.

    Only ranks that mark their steps' openings count. In V0, a rank opens its step after the driver's broadcast.
    """
    sides = (side for worker in workers for side in worker.groups if side.id and side.name == "tp")
    issued = {(side.id, op.number, op.step) for side in sides for op in side.operations if op.openings}
    return len(issued) > len({(group, number) for group, number, _ in issued})


def _is_past(member: Member, found: Difference, activity: Activity) -> bool:
    process, side = member
    if (operation := found.operations.get(process.name)) is None:  # it has yet to issue it, or is on another node
        return side.issued > found.number
    if operation.step:
        return _has_finished(process, activity, operation.step, operation.entered)
    # An engine has no steps, and neither has start-up.
    is_in_it = process.wait is not None and process.wait.target == side.id and process.wait.number <= operation.number
    return not is_in_it and (side.issued > operation.number or bool(process.steps) or _has_left(process, activity))


def _has_finished(process: Process, activity: Activity, serial: int, at: float) -> bool:
    latest = process.steps[-1] if process.steps else None
    ahead = latest.serial - serial if latest else 0
    if latest and ahead > 0 and (ahead >= RUN_AHEAD_STEPS or latest.opened - at > _RUN_AHEAD_SECONDS):
        return True
    has_unmarked_gpu = process.identity.gpu is not None and not process.device_issued
    if process.device_is_behind or process.owes_reply:
        return False
    return _has_left(process, activity) or (ahead > 0 and not has_unmarked_gpu)


def _has_left(process: Process, activity: Activity) -> bool:
    has_vanished = not process.alive and not process.marks  # gloo aborts on a mismatch
    return process.steady and not has_vanished and not activity.has_step and activity.doing is not Doing.WAITING
