"""What sidecars send each other: the model's own types, as JSON in which every field travels by name.

The schema is derived from the model. Unknown fields are ignored and absent ones take their defaults, so a new field
with a default needs no edit here. Renaming a field, or dropping one without a default, needs a new `VERSION`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cache, cached_property
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Final, Literal, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model
from pydantic_core import to_json

from stallscope.model.diagnosis import ProcessEvidence
from stallscope.model.snapshot import Membership, Moment, Operation, Process, Step

VERSION: Final = 2
MAX_OPERATIONS: Final = 2048
# The receiver fills these in, has its own, or they describe a process without the probe, which no peer reports.
_NOT_SENT: Final = frozenset({"setup", "origin", "seen", "remote_pid", "observed", "is_counted"})
_CONTAINERS: Final = (tuple, list, dict)

Count = Annotated[int, Field(ge=0, lt=1 << 63)]


class Message(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="ignore")


@dataclass(frozen=True)
class StepColumns(Sequence[Step]):
    """Steps as one list for each field. A reading holds hundreds, which are built only when a rule looks at them."""

    columns: Mapping[str, list[Any]]

    def __getitem__(self, index: Any) -> Any:
        return self._steps[index]

    def __iter__(self) -> Iterator[Step]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self.columns["serial"])

    @cached_property
    def _steps(self) -> tuple[Step, ...]:
        return tuple(map(Step, *self.columns.values()))


def _to_steps(message: Message) -> StepColumns:
    given = vars(message)
    length = len(given["serial"])
    defaults = {name: [value] * length for name, value in Step._field_defaults.items() if not given[name]}
    columns = given | defaults
    if any(len(column) != length for column in columns.values()):
        raise ValueError("the lists differ in length")
    return StepColumns(columns)


@cache
def sent_fields(kind: Any) -> Mapping[str, Any]:
    """The annotation of each field that is sent of a NamedTuple or a dataclass. Any other type has none."""
    is_record = hasattr(kind, "_fields") or is_dataclass(kind)
    return {name: hint for name, hint in kind.__annotations__.items() if name not in _NOT_SENT} if is_record else {}


def _schema(hint: Any) -> Any:
    """Rewrites an annotation so that pydantic reads each NamedTuple in it by name, as it does a dataclass."""
    fields: dict[str, Any]
    if hint == Sequence[Step]:
        fields = {name: (list.__class_getitem__(field), []) for name, field in sent_fields(Step).items()}
        return Annotated[create_model("Steps", __base__=Message, **fields), AfterValidator(_to_steps)]
    if hasattr(hint, "_fields"):
        fields = {
            name: (_schema(field), hint._field_defaults.get(name, ...)) for name, field in sent_fields(hint).items()
        }
        message = create_model(hint.__name__, __base__=Message, **fields)
        return Annotated[message, AfterValidator(lambda valid: hint(**vars(valid)))]
    if (origin := get_origin(hint)) in (tuple, Mapping, Union, UnionType):
        return (Union if origin is UnionType else origin)[tuple(map(_schema, get_args(hint)))]
    return hint


def _by_name(value: Any) -> Any:
    """Turns each NamedTuple in a container into a dict, since pydantic would write it as a list."""
    kind: type = type(value)
    if kind is dict:
        return {key: _by_name(item) if isinstance(item, _CONTAINERS) else item for key, item in value.items()}
    if names := sent_fields(kind):
        fields = {name: getattr(value, name) for name in names}
        for name, field in fields.items():
            if name == "steps" and kind is Process:
                fields[name] = _in_columns(field)
            elif field and isinstance(field, _CONTAINERS):
                fields[name] = _by_name(field)
        return fields
    return [_by_name(item) if isinstance(item, _CONTAINERS) else item for item in value]


def _in_columns(steps: Sequence[Step]) -> dict[str, Any]:
    return dict(zip(Step._fields, zip(*steps, strict=True), strict=False))


if TYPE_CHECKING:
    _Process = Process
    _Operation = Operation
    _Steps = Sequence[Step]
else:
    _Process, _Operation, _Steps = map(_schema, (Process, Operation, Sequence[Step]))


class Reading(Message):
    """The answer to `GET /peer/snapshot`."""

    version: Literal[2]
    sidecar: str
    """A random id that is new at each start. A sidecar recognises itself among its peers by it."""
    taken: float
    age: Annotated[float, Field(ge=0)]
    alarmed: bool
    runs: list[Annotated[list[_Process], Field(min_length=1)]]


class OperationsWanted(Message):
    """The body of `POST /peer/operations`."""

    group: str
    first: Count
    last: Count
    process: str | None = None
    """The key of one process, or None for every member of the group on that node."""
    version: int = VERSION


class Operations(Message):
    version: Literal[2]
    operations: dict[str, tuple[_Operation, ...]]
    steps: dict[str, _Steps]


class EvidenceWanted(Message):
    """The body of `POST /peer/evidence`."""

    steps: dict[str, Count | None]
    """The step at fault, by process key."""
    has_finding: bool


class Evidence(Message):
    processes: dict[str, ProcessEvidence]
    problems: list[str]
    codes: dict[str, str] = {}
    """The code of each problem, by its text."""


def reading(sidecar: str, taken: float, alarmed: bool, runs: Sequence[Sequence[Process]]) -> bytes:
    """Encodes a `Reading`, except for its `age`, which differs for each request."""
    return to_json({"version": VERSION, "sidecar": sidecar, "taken": taken, "alarmed": alarmed, "runs": _by_name(runs)})


def operations(found: Mapping[str, Sequence[Operation]], steps: Mapping[str, Sequence[Step]]) -> bytes:
    columns = {key: _in_columns(own) for key, own in steps.items()}
    return to_json({"version": VERSION, "operations": _by_name(found), "steps": columns})


_RECENT_STEPS = 40  # more than lie between two meetings of the DP engines


def in_brief(process: Process, diverged_at: Mapping[str, int]) -> Process:
    """Keeps a process's newest operations, and those at which its groups diverged, for nodes with no member there."""

    def briefly(side: Membership) -> Membership:
        number = diverged_at.get(side.id or "", 0)
        around = (operation for operation in side.operations[:-2] if operation.number in (number - 1, number))
        return side._replace(operations=(*around, *side.operations[-2:]))

    return process._replace(groups=tuple(map(briefly, process.groups)), steps=process.steps[-_RECENT_STEPS:])


def as_remote(process: Process, origin: str, offset: float, slack: float, seen: float) -> Process:
    """Puts a peer's process on our clock, and its PID where nothing that traces or signals will look.

    Times may be up to `slack` late. A stop signal is put at its earliest, so that no stop looks like a crash.
    """
    times = _shifted_fields(process, offset)
    if marks := times.get("marks"):
        times["marks"] = tuple(replace(mark, at=mark.at - slack * (mark.cause == "signal")) for mark in marks)
    return process._replace(**times, origin=origin, seen=seen, pid=None, remote_pid=process.pid)


def shifted(value: Any, offset: float) -> Any:
    """Adds `offset` to every `Moment` in a part of the model. A moment of 0 means never, and stays 0."""
    kind: type = type(value)
    if kind is float:
        return value and value + offset
    if kind is tuple:
        return tuple([shifted(item, offset) for item in value])
    if kind is dict:
        return {key: shifted(item, offset) for key, item in value.items()}
    if kind is StepColumns:
        times = {name: [time and time + offset for time in value.columns[name]] for name in _timed_fields(Step)}
        return StepColumns(value.columns | times)
    if not (changes := _shifted_fields(value, offset)):
        return value
    return value._replace(**changes) if hasattr(kind, "_fields") else replace(value, **changes)


def _shifted_fields(record: Any, offset: float) -> dict[str, Any]:
    kind: type = type(record)
    return {name: shifted(field, offset) for name in _timed_fields(kind) if (field := getattr(record, name))}


@cache
def _timed_fields(kind: Any) -> tuple[str, ...]:
    def holds_moment(hint: Any) -> bool:
        is_record = isinstance(hint, type) and bool(_timed_fields(hint))
        return hint == Moment or is_record or any(map(holds_moment, get_args(hint)))

    return tuple(name for name, hint in sent_fields(kind).items() if holds_moment(hint))
