"""What sidecars send each other. Every field travels by name, and unknown ones are ignored.

A new field with a default needs no new version. Renaming or dropping one does, and so does a new value of a closed set,
such as a phase. A sidecar asks for the newest version that it knows, and is answered in that or in an older one.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import to_json

from stallscope.model.diagnosis import ProcessEvidence
from stallscope.model.snapshot import (
    Backlog,
    Call,
    Channel,
    Identity,
    Mark,
    Membership,
    Operation,
    Phase,
    Process,
    StalledRequest,
    Step,
    Vitals,
    Wait,
    WaitKind,
)
from stallscope.peers.lazy_steps import LazySteps

VERSION: Final = 2
MAX_OPERATIONS: Final = 2048

Count = Annotated[int, Field(ge=0, lt=1 << 63)]


class Message(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="ignore")


class _Operation(Message):
    number: int
    call: Call
    size: int
    digest: int
    openings: int
    opens_step: bool
    entered: float
    step: int
    draft_pass: int = 0
    round: int = 0
    sent: int = 0
    replayed: bool = False


class _Steps(Message):
    """One list for each field, since a reading holds hundreds of steps. Let any list that is added be absent."""

    serial: list[int] = []
    kind: list[Literal["real", "dummy"]] = []
    tokens: list[int] = []
    requests: list[int] = []
    received: list[int] = []
    opened: list[float] = []
    target_passes: list[int] = []
    draft_passes: list[int] = []
    empty_steps: list[int] = []
    undrafted_length: list[int] = []

    @model_validator(mode="after")
    def _are_of_one_length(self) -> "_Steps":
        if len(set(map(len, vars(self).values()))) > 1:
            raise ValueError("the lists differ in length")
        return self

    def unpacked(self) -> Sequence[Step]:
        return LazySteps(lambda: map(Step, *vars(self).values()))


class _Group(Message):
    id: str | None
    name: str
    size: int
    position: int
    issued: int
    operations: list[_Operation] = []
    background: int = 0
    required: bool = True


class _Channel(Message):
    id: str
    writes: bool
    begun: int
    passed: int
    background: int = 0
    peer: tuple[str, int] | None = None


class _Wait(Message):
    kind: WaitKind
    target: str | None
    number: int
    since: float
    blocking: bool = True


class _Backlog(Message):
    requests: int = 0
    starved_since: float | None = None
    remote_kv: int = 0
    oldest_seconds: float = 0.0
    schedules: int = 0
    stalled: tuple[StalledRequest, ...] = ()
    nothing_to_run_at: float = 0.0
    thrashing_since: float | None = None


class _Vitals(Message):
    state: str
    last_work: float


class _Process(Message):
    name: str
    identity: Identity
    alive: bool
    pid: int | None
    phase: Phase
    blind: frozenset[str]
    steady: bool
    heartbeat: float
    progress: float
    busy: bool
    wait: _Wait | None
    broken_wait: _Wait | None
    groups: list[_Group]
    channels: list[_Channel]
    steps: _Steps
    real_steps: int
    dummy_steps: int
    empty_steps: int
    left_real_step: float
    backlog: _Backlog
    marks: tuple[Mark, ...]
    vitals: _Vitals | None
    device_issued: int
    device_finished: int
    hand_overs: dict[str, float | None] = {}
    rpc: str | None = None
    task_since: float | None = None
    computed_at: float = 0.0
    outside_at: float = 0.0
    paused: bool = False

    def unpacked(self) -> Process:
        groups = ({**vars(side), "operations": _operations(side.operations)} for side in self.groups)
        parts: dict[str, Any] = {
            "wait": self.wait and Wait(**vars(self.wait)),
            "broken_wait": self.broken_wait and Wait(**vars(self.broken_wait)),
            "groups": tuple(Membership(**side) for side in groups),
            "channels": tuple(Channel(**vars(end)) for end in self.channels),
            "steps": self.steps.unpacked(),
            "backlog": Backlog(**vars(self.backlog)),
            "vitals": self.vitals and Vitals(**vars(self.vitals)),
        }
        return Process(**vars(self) | parts)


class Reading(Message):
    """The answer to `GET /peer/snapshot?version=N`."""

    version: Literal[2]
    sidecar: str
    """New at each start. A sidecar finds itself among its peers by it."""
    taken: float
    age: Annotated[float, Field(ge=0)]
    alarmed: bool
    runs: list[Annotated[list[_Process], Field(min_length=1)]]

    def processes(self) -> list[list[Process]]:
        return [[process.unpacked() for process in run] for run in self.runs]


class OperationsWanted(Message):
    """`POST /peer/operations`."""

    group: str
    first: Count
    last: Count
    process: str | None = None
    """A key; None for every member on that node."""
    version: int = 1


class Operations(Message):
    version: Literal[2]
    operations: dict[str, list[_Operation]]
    steps: dict[str, _Steps]

    def unpacked(self) -> tuple[Mapping[str, Sequence[Operation]], Mapping[str, Sequence[Step]]]:
        found = {key: _operations(each) for key, each in self.operations.items()}
        return found, {key: each.unpacked() for key, each in self.steps.items()}


class EvidenceWanted(Message):
    """`POST /peer/evidence`. It and its answer are the same in every version."""

    steps: dict[str, Count | None]
    """The step at fault, by process key."""
    has_finding: bool


class Evidence(Message):
    processes: dict[str, ProcessEvidence]
    problems: list[str]


def reading(sidecar: str, taken: float, alarmed: bool, runs: Sequence[Sequence[Process]]) -> bytes:
    """Without its `age`."""
    packed = [[_named(process) for process in run] for run in runs]
    return to_json({"version": VERSION, "sidecar": sidecar, "taken": taken, "alarmed": alarmed, "runs": packed})


def operations(found: Mapping[str, Sequence[Operation]], steps: Mapping[str, Sequence[Step]]) -> bytes:
    packed = {key: [_named(operation) for operation in each] for key, each in found.items()}
    return to_json(
        {"version": VERSION, "operations": packed, "steps": {k: _columns(each) for k, each in steps.items()}}
    )


_FIELDS: Final[Mapping[type, tuple[str, ...]]] = {
    kind: tuple(schema.model_fields)
    for kind, schema in (
        (Process, _Process),
        (Membership, _Group),
        (Operation, _Operation),
        (Channel, _Channel),
        (Wait, _Wait),
        (Backlog, _Backlog),
        (Vitals, _Vitals),
    )
}


def _named(value: Any) -> Any:
    """One of the model's tuples, with those of its fields that the schema has."""
    if (fields := _FIELDS.get(type(value))) is None:
        return [_named(each) for each in value] if type(value) is tuple else value
    return {name: (_columns if name == "steps" else _named)(getattr(value, name)) for name in fields}


def _columns(steps: Sequence[Step]) -> dict[str, Any]:
    columns = zip(Step._fields, zip(*steps, strict=True), strict=False)
    return {name: column for name, column in columns if name in _Steps.model_fields}


def _operations(packed: Sequence[_Operation]) -> tuple[Operation, ...]:
    return tuple(Operation(**vars(each)) for each in packed)
