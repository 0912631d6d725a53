"""Checks that the ranks of a TP group made the same exchanges in the steps that gave an answer its tokens.

A rank that skips a gather sends wrong tokens some tenths of a second before the sidecar can prove it, and a short
answer would end in that time. So the API server reads the ranks' journals itself, before it lets an answer end. It
draws no conclusion from a difference: it only waits for the sidecar's order.
"""

import asyncio
import bisect
import contextlib
import os
import struct
import time
from collections.abc import Sequence
from typing import NamedTuple

from stallscope_probe.journal import layout
from stallscope_probe.journal.orders import Ring

_PATIENCE_SECONDS = 2.0
"""The sidecar proves a divergence within a second. If it has not by now, a rank is only slow."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 0.05
_WORDS = struct.Struct(f"<{layout.STEP_SERIAL + 1}Q")
_NUMBER, _DIGEST, _STEP = 0, 1, 6  # places in layout.OPERATION


class _Position(NamedTuple):
    step: int
    is_busy: bool
    awaited: int
    """The number of the RPC that it waits for. A step is several RPCs."""


class _Rank:
    def __init__(self, folder: str, ring: Ring) -> None:
        journal, self._lane, self._offset, self._capacity = ring
        path = os.path.join(folder, os.path.basename(journal) + layout.SUFFIX)
        self._file = open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def position(self) -> _Position:
        words = _WORDS.unpack(self._read(0, _WORDS.size))
        awaited = words[layout.WAIT] & layout.WAIT_NUMBER_MASK
        return _Position(words[layout.STEP_SERIAL], bool(words[layout.BUSY]), awaited)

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


class TpGroup:
    def __init__(self, folder: str, rings: Sequence[Ring]) -> None:
        self._ranks: list[_Rank] = []
        self._has_timed_out = False
        with contextlib.suppress(OSError):  # its journals were deleted, which the sidecar reports
            self._ranks = [_Rank(folder, ring) for ring in rings]

    def close(self) -> None:
        ranks, self._ranks = self._ranks, []
        for rank in ranks:
            rank.close()

    async def wait_for_agreement(self) -> None:
        """This nearly always returns at once. After one wait in vain, none waits until the ranks agree again."""
        finished = max((place.step - place.is_busy for place in map(_Rank.position, self._ranks)), default=0)
        deadline, pause = time.monotonic() + _PATIENCE_SECONDS, _FIRST_PAUSE_SECONDS
        may_wait = not self._has_timed_out
        while not (agree := self._agree_after(finished)) and may_wait and time.monotonic() < deadline:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        self._has_timed_out = not agree

    def _agree_after(self, step: int) -> bool:
        """A rank is done with a step once it has opened a later one, or waits for the same RPC as all the others."""
        places = set(map(_Rank.position, self._ranks))
        are_idle_alike = len(places) == 1 and not any(place.is_busy for place in places)
        are_done = are_idle_alike or all(place.step > step for place in places)
        return are_done and len({rank.digest_after(step) for rank in self._ranks}) <= 1
