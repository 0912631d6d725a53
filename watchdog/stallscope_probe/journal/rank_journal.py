"""Reads how far another process has got in one group. It uses pread, as the sidecar does."""

import bisect
import os
import struct
from typing import NamedTuple

from stallscope_probe.journal import layout
from stallscope_probe.journal.orders import Ring

_WORDS = struct.Struct(f"<{layout.STEP_SERIAL + 1}Q")
_NUMBER, _DIGEST, _STEP = 0, 1, 6  # places in layout.OPERATION


class Position(NamedTuple):
    step: int
    is_busy: bool
    awaited: int
    """The number of the RPC that it waits for. A step is several RPCs."""


class RankJournal:
    def __init__(self, folder: str, ring: Ring) -> None:
        journal, self._lane, self._offset, self._capacity = ring
        path = os.path.join(folder, os.path.basename(journal) + layout.SUFFIX)
        self._file = open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def position(self) -> Position:
        words = _WORDS.unpack(self._read(0, _WORDS.size))
        awaited = words[layout.WAIT] & layout.WAIT_NUMBER_MASK
        return Position(words[layout.STEP_SERIAL], bool(words[layout.BUSY]), awaited)

    def digest_after(self, step: int) -> tuple[int, int]:
        """The number and the digest of its last operation up to the end of that step. A torn read only differs."""
        newest = int.from_bytes(self._read(8 * (layout.lane_word(self._lane) + layout.LANE_RECORDS), 8), "little")
        if (last := self._record(newest))[_STEP] > step:
            kept = range(max(0, newest - self._capacity // 2), newest)
            last = self._record(kept.start - 1 + bisect.bisect(kept, step, key=lambda i: self._record(i)[_STEP]))
        return last[_NUMBER], last[_DIGEST]

    def _record(self, index: int) -> tuple[int, ...]:
        size = layout.OPERATION.size
        return layout.OPERATION.unpack(self._read(self._offset + index % self._capacity * size, size))

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)
