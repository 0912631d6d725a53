"""Checks that the ranks of a TP group made the same exchanges in the steps that gave an answer its tokens.

A rank that skips a gather sends wrong tokens some tenths of a second before the sidecar can prove it, and a short
answer would end in that time. So the API server reads the ranks' journals itself, before it lets an answer end. It
draws no conclusion from a difference: it only waits for the sidecar's order.
"""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from stallscope_probe.journal.orders import Ring
from stallscope_probe.journal.rank_journal import RankJournal

_PATIENCE_SECONDS = 2.0
"""The sidecar proves a divergence within a second. If it has not by now, a rank is only slow."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 0.05


class TpGroup:
    def __init__(self, folder: str, rings: Sequence[Ring]) -> None:
        self._ranks: list[RankJournal] = []
        self._has_timed_out = False
        with contextlib.suppress(OSError):  # its journals were deleted, which the sidecar reports
            self._ranks = [RankJournal(folder, ring) for ring in rings]

    def close(self) -> None:
        ranks, self._ranks = self._ranks, []
        for rank in ranks:
            rank.close()

    async def wait_for_agreement(self) -> None:
        """This nearly always returns at once. After one wait in vain, none waits until the ranks agree again."""
        finished = max((place.step - place.is_busy for place in map(RankJournal.position, self._ranks)), default=0)
        deadline, pause = time.monotonic() + _PATIENCE_SECONDS, _FIRST_PAUSE_SECONDS
        may_wait = not self._has_timed_out
        while not (agree := self._agree_after(finished)) and may_wait and time.monotonic() < deadline:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        self._has_timed_out = not agree

    def _agree_after(self, step: int) -> bool:
        """A rank is done with a step once it has opened a later one, or waits for the same RPC as all the others."""
        places = set(map(RankJournal.position, self._ranks))
        are_idle_alike = len(places) == 1 and not any(place.is_busy for place in places)
        are_done = are_idle_alike or all(place.step > step for place in places)
        return are_done and len({rank.digest_after(step) for rank in self._ranks}) <= 1
