"""What sidecars send each other. Tuples travel by position, so any change to the model needs a new FORMAT."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Final

from pydantic import BaseModel, ConfigDict, Field

from stallscope.model.diagnosis import ProcessEvidence
from stallscope.model.snapshot import Membership, Operation, Process, Step, Wait

FORMAT: Final = 1
MAX_OPERATIONS: Final = 2048
_RECENT_STEPS = 40  # more than lie between two meetings of the DP engines

Count = Annotated[int, Field(ge=0, lt=1 << 63)]


class _Message(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Reading(_Message):
    format: int = FORMAT
    sidecar: str
    """New at each start. A sidecar finds itself among its peers by it."""
    taken: float
    age: Annotated[float, Field(ge=0)]
    alarmed: bool
    runs: list[Annotated[list[Process], Field(min_length=1)]]


class OperationsWanted(_Message):
    group: str
    first: Count
    last: Count
    process: str | None = None
    """A key; None for every member on that node."""


class Operations(_Message):
    operations: dict[str, list[Operation]]
    steps: dict[str, list[Step]]


class EvidenceWanted(_Message):
    steps: dict[str, Count | None]
    """The step at fault, by process key."""
    has_finding: bool


class Evidence(_Message):
    processes: dict[str, ProcessEvidence]
    problems: list[str]


def in_brief(process: Process, parted_at: Mapping[str, int]) -> Process:
    """With its newest operations, and those at which its groups parted: a node with no member there fetches none."""

    def briefly(side: Membership) -> Membership:
        number = parted_at.get(side.id or "", 0)
        around = (each for each in side.operations[:-2] if each.number in (number - 1, number))
        return side._replace(operations=(*around, *side.operations[-2:]))

    return process._replace(groups=tuple(map(briefly, process.groups)), steps=process.steps[-_RECENT_STEPS:])


def as_remote(process: Process, origin: str, offset: float, slack: float, seen: float) -> Process:
    """With its times on our clock, and its PID where nothing that traces or signals will look.

    Times may be up to `slack` late. A stop signal gets the benefit of that doubt.
    """

    def moved(wait: Wait | None) -> Wait | None:
        return wait and wait._replace(since=wait.since + offset)

    starved, vitals = process.backlog.starved_since, process.vitals
    return process._replace(
        identity=replace(process.identity, started=process.identity.started + offset),
        origin=origin,
        seen=seen,
        pid=None,
        remote_pid=process.pid,
        heartbeat=process.heartbeat + offset,
        progress=process.progress + offset,
        left_real_step=process.left_real_step and process.left_real_step + offset,
        wait=moved(process.wait),
        broken_wait=moved(process.broken_wait),
        groups=tuple(side._replace(operations=moved_operations(side.operations, offset)) for side in process.groups),
        steps=moved_steps(process.steps, offset),
        backlog=process.backlog._replace(starved_since=starved and starved + offset),
        marks=tuple(replace(mark, at=mark.at + offset - slack * (mark.cause == "signal")) for mark in process.marks),
        vitals=vitals and vitals._replace(last_work=vitals.last_work + offset),
    )


def moved_operations(operations: Iterable[Operation], offset: float) -> tuple[Operation, ...]:
    return tuple(operation._replace(entered=operation.entered + offset) for operation in operations)


def moved_steps(steps: Iterable[Step], offset: float) -> tuple[Step, ...]:
    return tuple(Step(*step[:5], step.opened + offset, *step[6:]) for step in steps)
