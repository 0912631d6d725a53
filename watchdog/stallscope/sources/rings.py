"""Reads a journal's rings of operations, one for each group."""

import bisect
import functools
import operator
import os
import struct
from collections.abc import Hashable
from io import FileIO

from stallscope.model.snapshot import Operation
from stallscope.sources.facts import Facts, GroupFact
from stallscope_probe.journal import layout

_KEPT_LOOKUPS = 512
_INVERSE_FACTOR = pow(layout.DIGEST_FACTOR, -1, layout.DIGEST_MODULUS)

Record = tuple[int, ...]


def slots(fd: int, shape: struct.Struct, ring: int, capacity: int, first: int, last: int) -> bytes:
    """The records in the slots of `first` to `last`. They may be torn, or from another lap."""
    found = b""
    while first <= last:
        slot = first % capacity
        count = min(last - first + 1, capacity - slot)
        data = os.pread(fd, count * shape.size, ring + slot * shape.size)
        found += data[: len(data) - len(data) % shape.size]
        first += count
    return found


class OperationRing:
    """A record is one eager operation, or all that one graph replay did in this group."""

    def __init__(self, file: FileIO, facts: Facts, group: GroupFact) -> None:
        self._file, self._facts, self.group = file, facts, group
        self.key: Hashable = (facts.identity.key, group.lane, group.ring, group.generation)
        self.issued = self.records = 0
        self._newest: Operation | None = None
        # A peer may be read only every few seconds, and is compared with the same operation of ours until then.
        self._looked_up: dict[int, Operation] = {}

    def advance(self, records: int, issued: int) -> None:
        """Moves to the newest record. Its own number counts, since two bare counters may be of different moments."""
        if records != self.records or self._newest is None:
            found = self._records(records, records) if records else []
            self.records, self.issued = records, found[0][0] if found else issued
            self._newest = next(iter(self._expand(found[0], self.issued, self.issued)), None) if found else None

    def between(self, first: int, last: int) -> list[Operation]:
        """The operations from `first` to `last`, as far as the ring still holds them."""
        last = min(last, self.issued)
        if first > last:
            return []
        records = self._records(start := self._find(first), start if first == last else self._find(last))
        return [operation for record in records for operation in self._expand(record, first, last)]

    def at(self, number: int) -> Operation | None:
        if number == self.issued and self._newest is not None:
            return self._newest
        if number <= self.issued and (known := self._looked_up.get(number)):
            return known
        if len(self._looked_up) > _KEPT_LOOKUPS:
            self._looked_up.clear()
        found = self.between(number, number)
        return self._looked_up.setdefault(number, found[0]) if found else None

    @property
    def oldest(self) -> int:
        """A number that the ring holds from, with some slack for the writer, which is overwriting its tail."""
        index = self.records - self.group.capacity * 7 // 8
        return 1 if index <= 1 else self._number_at(index)

    def _find(self, number: int) -> int:
        """The index of the record that holds an operation: as many records back as operations, or fewer."""
        earliest = max(1, self.records - (self.issued - number), self.records - self.group.capacity + 1)
        if earliest >= self.records or self._number_at(earliest) >= number:
            return earliest
        return earliest + bisect.bisect_left(range(earliest, self.records), number, key=self._number_at)

    def _number_at(self, index: int) -> int:
        found = self._records(index, index)
        return found[0][0] if found and found[0][0] <= self.issued else 0

    def _records(self, first: int, last: int) -> list[Record]:
        data = slots(self._file.fileno(), layout.OPERATION, self.group.ring, self.group.capacity, first, last)
        found = layout.OPERATION.iter_unpack(data)
        salt = layout.CHECK_SALT ^ self.group.generation
        return [record for record in found if functools.reduce(operator.xor, record) == salt]

    def _expand(self, record: Record, first: int, last: int) -> list[Operation]:
        end, digest, openings, flags, size, entered, step, engine_round, sent, _ = record
        replayed, reference = bool(flags & layout.REPLAY), flags & layout.CALL_MASK
        if replayed:
            listed = self._facts.graphs.get(reference, [])
        else:
            listed = [(self._facts.calls[reference], size)] if reference in self._facts.calls else []
        start, draft_pass = end - len(listed) + 1, flags >> layout.DRAFT_PASS_SHIFT
        found = []
        for number in range(end, max(start, first) - 1, -1):
            (call, signature), size = listed[number - start]
            if number <= last:
                opens = number == start and bool(flags & layout.OPENS_STEP)
                context = (entered / 1e9, step, draft_pass, engine_round, sent, replayed)
                found.append(Operation(number, call, size, digest, openings, opens, *context))
            if replayed:
                digest = (digest - signature - size) * _INVERSE_FACTOR % layout.DIGEST_MODULUS
        return found[::-1]
