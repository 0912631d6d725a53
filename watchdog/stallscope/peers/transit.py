"""What happens to a process on its way to another node: it is cut down, and then put on that node's clock."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from stallscope.model.snapshot import Membership, Operation, Process, Step, Wait
from stallscope.peers.lazy_steps import LazySteps

_RECENT_STEPS = 40  # more than lie between two meetings of the DP engines


def in_brief(process: Process, parted_at: Mapping[str, int]) -> Process:
    """With its newest operations, and those at which its groups diverged, for nodes with no member there."""

    def briefly(side: Membership) -> Membership:
        number = parted_at.get(side.id or "", 0)
        around = (each for each in side.operations[:-2] if each.number in (number - 1, number))
        return side._replace(operations=(*around, *side.operations[-2:]))

    return process._replace(groups=tuple(map(briefly, process.groups)), steps=process.steps[-_RECENT_STEPS:])


def as_remote(process: Process, origin: str, offset: float, slack: float, seen: float) -> Process:
    """With its times on our clock, and its PID where nothing that traces or signals will look.

    Times may be up to `slack` late. A stop signal is put at its earliest, so that no stop looks like a crash.
    """

    def moved(wait: Wait | None) -> Wait | None:
        return wait and wait._replace(since=wait.since + offset)

    backlog, vitals = process.backlog, process.vitals
    return process._replace(
        identity=replace(process.identity, started=process.identity.started + offset),
        origin=origin,
        seen=seen,
        pid=None,
        remote_pid=process.pid,
        heartbeat=process.heartbeat + offset,
        progress=process.progress + offset,
        left_real_step=process.left_real_step and process.left_real_step + offset,
        task_since=process.task_since and process.task_since + offset,
        computed_at=process.computed_at and process.computed_at + offset,
        outside_at=process.outside_at and process.outside_at + offset,
        wait=moved(process.wait),
        broken_wait=moved(process.broken_wait),
        groups=tuple(side._replace(operations=moved_operations(side.operations, offset)) for side in process.groups),
        steps=LazySteps(partial(moved_steps, process.steps, offset)),
        backlog=backlog._replace(
            starved_since=backlog.starved_since and backlog.starved_since + offset,
            thrashing_since=backlog.thrashing_since and backlog.thrashing_since + offset,
            nothing_to_run_at=backlog.nothing_to_run_at and backlog.nothing_to_run_at + offset,
        ),
        hand_overs={name: since and since + offset for name, since in process.hand_overs.items()},
        marks=tuple(replace(mark, at=mark.at + offset - slack * (mark.cause == "signal")) for mark in process.marks),
        vitals=vitals and vitals._replace(last_work=vitals.last_work + offset),
    )


def moved_operations(operations: Iterable[Operation], offset: float) -> tuple[Operation, ...]:
    return tuple(operation._replace(entered=operation.entered + offset) for operation in operations)


def moved_steps(steps: Iterable[Step], offset: float) -> tuple[Step, ...]:
    return tuple(Step(*step[:5], step.opened + offset, *step[6:]) for step in steps)
