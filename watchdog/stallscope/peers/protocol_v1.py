"""Format 1 of the peer protocol, for sidecars that know no other. It sends the model's tuples by position.

Such a sidecar refuses a tuple that is longer than its own, so the fields that were added since are cut off here.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Final

from pydantic import Field
from pydantic_core import to_json

from stallscope.model.snapshot import Backlog, Channel, Membership, Operation, Process, Step, Vitals, Wait
from stallscope.peers.protocol import Message

FORMAT: Final = 1

_LENGTHS: Final = {Process: 27, Membership: 8, Operation: 12, Step: 10, Channel: 6, Wait: 5, Backlog: 5, Vitals: 2}


class Reading(Message):
    format: int = FORMAT
    sidecar: str
    taken: float
    age: Annotated[float, Field(ge=0)]
    alarmed: bool
    runs: list[Annotated[list[Process], Field(min_length=1)]]

    def processes(self) -> list[list[Process]]:
        return self.runs


class Operations(Message):
    operations: dict[str, list[Operation]]
    steps: dict[str, list[Step]]

    def unpacked(self) -> tuple[Mapping[str, Sequence[Operation]], Mapping[str, Sequence[Step]]]:
        return self.operations, self.steps


def reading(sidecar: str, taken: float, alarmed: bool, runs: Sequence[Sequence[Process]]) -> bytes:
    """Without its `age`."""
    return to_json({"format": FORMAT, "sidecar": sidecar, "taken": taken, "alarmed": alarmed, "runs": _cut(runs)})


def operations(found: Mapping[str, Sequence[Operation]], steps: Mapping[str, Sequence[Step]]) -> bytes:
    parts = {"operations": found, "steps": steps}
    return to_json({name: {key: _cut(each) for key, each in part.items()} for name, part in parts.items()})


def _cut(value: Any) -> Any:
    if not isinstance(value, tuple | list):
        return value
    return [_cut(part) for part in value[: _LENGTHS.get(type(value))]]
