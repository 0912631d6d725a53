"""What happens to a process on its way to another node: it is cut down, and then put on that node's clock."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, get_args

from stallscope.model.snapshot import Membership, Moment, Process, Step
from stallscope.peers.protocol import StepColumns, sent_fields

_RECENT_STEPS = 40  # more than lie between two meetings of the DP engines


def in_brief(process: Process, parted_at: Mapping[str, int]) -> Process:
    """Keeps a process's newest operations, and those at which its groups diverged, for nodes with no member there."""

    def briefly(side: Membership) -> Membership:
        number = parted_at.get(side.id or "", 0)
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
