"""Finds the first operation at which a group's members disagree."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from stallscope.model.snapshot import Member, Operation


class Difference(NamedTuple):
    members: tuple[Member, ...]
    number: int
    operations: Mapping[str, Operation]
    """The operation as each process issued it, for those that have."""
    operations_differ: bool
    """False if the operations match and only the step boundaries differ."""
    located: bool
    """False if they diverged earlier, at an operation that the journals no longer hold."""

    @property
    def at(self) -> float:
        return max(operation.entered for operation in self.operations.values())


def comparable(members: Sequence[Member]) -> tuple[Member, ...]:
    """The members whose sequences are whole, and so can be held against each other."""
    # What one rank issues from a background thread, another might issue in its sequence.
    if len({member.side.background > 0 for member in members}) > 1:
        return ()
    if len({member.side.position for member in members}) < len(members):
        return ()
    return tuple(member for member in members if "operations" not in member.process.blind)


def first_difference(members: Sequence[Member], before: float) -> Difference | None:
    """Looks only at operations entered before `before`: a stop signal cuts steps short at different places."""
    members = comparable(members)
    sees_steps = not any("steps" in member.process.blind for member in members)
    for number, operations in _by_number(members, before):
        one, *others = operations.values()
        if len(set(map(_fingerprint, operations.values()))) > 1:
            located = any((other.call.form, other.size) != (one.call.form, one.size) for other in others)
            return Difference(members, number, operations, operations_differ=True, located=located)
        if sees_steps and any(other.openings != one.openings for other in others):
            located = any(other.opens_step != one.opens_step for other in others)
            return Difference(members, number, operations, operations_differ=False, located=located)
    return None


def later_differences(difference: Difference, before: float) -> Iterator[Difference]:
    """Digests that differ once differ for ever, so only the operations themselves can show another.

    A difference in form that the members have already got past is not given again.
    """
    passed = {operation.call.form for operation in difference.operations.values()}
    for number, operations in _by_number(difference.members, before):
        forms = {operation.call.form for operation in operations.values()}
        sizes = {operation.size for operation in operations.values()}
        if number > difference.number and (len(sizes) > 1 or (len(forms) > 1 and forms != passed)):
            yield Difference(difference.members, number, operations, operations_differ=True, located=True)


def _fingerprint(operation: Operation) -> object:
    """Without a digest, only the operation itself can be compared, and not those before it."""
    return (operation.call.form, operation.size) if operation.digest is None else operation.digest


def _by_number(members: Sequence[Member], before: float) -> list[tuple[int, dict[str, Operation]]]:
    found: dict[int, dict[str, Operation]] = {}
    for process, side in members:
        for operation in side.operations:
            if operation.entered < before:
                found.setdefault(operation.number, {})[process.name] = operation
    return sorted(found.items())
