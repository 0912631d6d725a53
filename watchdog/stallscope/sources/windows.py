"""Decides which operations are worth reading. Reading them all would cost a third of a core."""

import bisect
from collections.abc import Hashable, Sequence
from typing import Protocol

from stallscope.model.snapshot import ENGINE_GROUP, Operation

_HISTORY = 1024
"""Operations read before a difference: several steps of a large model."""

Window = tuple[Operation, ...]


class Ring(Protocol):
    """One member's operations in one group."""

    @property
    def key(self) -> Hashable: ...

    @property
    def issued(self) -> int: ...

    @property
    def oldest(self) -> int: ...

    def at(self, number: int) -> Operation | None: ...

    def between(self, first: int, last: int) -> list[Operation]: ...


class GroupReader:
    """Reads one group's operations from all of its members."""

    def __init__(self, name: str) -> None:
        self._recent = 2 if name == ENGINE_GROUP else 1
        self.diverged_at: int | None = None
        self._kept: dict[Hashable, tuple[tuple[int, int], Window]] = {}

    def read(self, rings: Sequence[Ring], *, standing: bool, may_cross: bool = False) -> list[Window]:
        """Each member's newest operation, the leader's at the same numbers, and a history where they differ.

        `standing` says that nothing in the deployment has moved since the last reading. `may_cross` says that ranks
        of several groups stand still in a step, so that the order among their groups is worth a look.
        """
        leader = max(rings, key=lambda ring: ring.issued)
        windows = [self._newest(ring) for ring in rings]
        numbers = {operation.number for window in windows for operation in window}
        reference = {number: found for number in numbers if (found := leader.at(number))}
        for ring, window in zip(rings, windows, strict=True):
            if window and differ(window[-1], reference.get(window[-1].number)):
                self.note_difference(ring, leader)
        windows[rings.index(leader)] = tuple(sorted(reference.values(), key=lambda operation: operation.number))

        end, behind = self.diverged_at, min(ring.issued for ring in rings)
        if end is None and (may_cross or (standing and behind < leader.issued)):
            end = behind + 1
        elif end is not None and standing and behind > end:  # they went on, and may have diverged again
            windows = [merged(self.history(r, behind + 1, "latest"), w) for r, w in zip(rings, windows, strict=True)]
        if end is None:
            self._kept.clear()
            return windows
        return [merged(self.history(ring, end), window) for ring, window in zip(rings, windows, strict=True)]

    def _newest(self, ring: Ring) -> Window:
        numbers = range(max(1, ring.issued - self._recent + 1), ring.issued + 1)
        return tuple(found for number in numbers if (found := ring.at(number)))

    def note_difference(self, ring: Ring, leader: Ring) -> None:
        """Digests that differ once differ for ever, so the first difference is found by bisection."""

        def differs(number: int) -> bool:
            return differ(ring.at(number), leader.at(number))

        last = min(ring.issued, leader.issued)
        last = last if self.diverged_at is None else min(last, self.diverged_at - 1)
        if differs(last):
            numbers = range(min(max(ring.oldest, leader.oldest), last), last)
            self.diverged_at = numbers.start + bisect.bisect_left(numbers, True, key=differs)

    def history(self, ring: Ring, end: int, purpose: str = "first") -> Window:
        """Read once, and kept: the ring will overwrite it if the ranks go on."""
        key, extent = (ring.key, purpose), (end, min(end, ring.issued))
        if key not in self._kept or self._kept[key][0] != extent:
            self._kept[key] = extent, tuple(ring.between(max(1, end - _HISTORY), end))
        return self._kept[key][1]


def differ(one: Operation | None, other: Operation | None) -> bool:
    return one is not None and other is not None and (one.digest, one.openings) != (other.digest, other.openings)


def merged(history: Window, window: Window) -> Window:
    if not history:
        return window
    by_number = {operation.number: operation for operation in (*history, *window)}
    return tuple(by_number[number] for number in sorted(by_number))
