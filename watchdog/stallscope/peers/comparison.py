"""Reads one group's operations across nodes: the newest while they agree, and a history where they do not."""

from collections.abc import Hashable, Sequence

from stallscope.model.snapshot import Membership, Operation, Process, Step
from stallscope.peers import protocol
from stallscope.peers.client import PeerClient
from stallscope.sources.windows import GroupReader, Ring, Window, differ, merged

_MAX_HISTORIES = 4
_MAX_CACHED = 256
_REACH = 1 << 20

Fetched = dict[tuple[str, int], dict[str, Operation]]
"""Operations that were fetched from peers: by peer and number, then by process key."""


class RemoteRing:
    """A member on another node. What its last reading does not hold is fetched, which may raise PeerFailed."""

    def __init__(self, client: PeerClient, process: Process, side: Membership, reader: "CrossReader") -> None:
        self.key: Hashable = (process.identity.key, side.id)
        self.issued, self.oldest = side.issued, max(1, side.issued - _REACH)
        self._client, self._process, self._side, self._reader = client, process.identity.key, side, reader

    def at(self, number: int) -> Operation | None:
        if not 0 < number <= self.issued:
            return None
        if found := self._side.at(number):
            return found
        fetched = self._reader.fetched.get((self._client.name, number), {})
        if self._process not in fetched:  # one request serves all the members on that node
            answer = self._fetch(number, number, None)
            fetched = {key: window[0] for key, window in answer.items() if window and window[0].number == number}
            self._reader.fetched[self._client.name, number] = fetched
        return fetched.get(self._process)

    def between(self, first: int, last: int) -> list[Operation]:
        return list(self._fetch(first, min(last, self.issued), self._process).get(self._process, ()))

    def _fetch(self, first: int, last: int, process: str | None) -> dict[str, Window]:
        wanted = protocol.OperationsWanted(group=self._side.id or "", first=first, last=last, process=process)
        answer, offset = self._client.operations(wanted), self._client.offset
        if process:
            self._reader.steps[process] = tuple(protocol.shifted(answer.steps.get(process, ()), offset))
        return {key: protocol.shifted(window, offset) for key, window in answer.operations.items()}


class CrossReader(GroupReader):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.fetched: Fetched = {}
        self.steps: dict[str, tuple[Step, ...]] = {}
        self._counts: list[int] = []
        self._agreed: dict[Hashable, tuple[Hashable, int]] = {}
        """By ring: the ring and the number at which they last agreed. A calm peer is read once in many comparisons."""

    def across(self, local: Sequence[Ring], remote: Sequence[Ring], *, alarmed: bool) -> dict[Hashable, Window]:
        """Returns more operations for each ring. Unless `alarmed`, a peer's newest is only looked up in our rings."""
        if len(self.fetched) > _MAX_CACHED:
            self.fetched.clear()
        rings, anchor = [*local, *remote], max(local, key=lambda ring: ring.issued)
        leader = max(rings, key=lambda ring: ring.issued)
        counts, before = [ring.issued for ring in rings], self._counts
        self._counts = counts
        anchor_stands = before[: len(local)] == counts[: len(local)]
        for ring in rings:
            if ring.issued <= anchor.issued or alarmed or anchor_stands:
                self._compare(ring, anchor)
            if ring.issued > anchor.issued and alarmed:
                self._compare(ring, leader)

        end = self.diverged_at
        if end is None and alarmed and counts == before and min(counts) < leader.issued:
            end = min(counts) + 1
        if end is None:
            return {}
        usual = anchor.at(end)
        odd = [ring for ring in remote if (own := ring.at(end)) is None or usual is None or differ(own, usual)]
        windows = {ring.key: self.history(ring, end) for ring in (*local, *odd[:_MAX_HISTORIES])}
        for ring in remote:
            around = tuple(filter(None, (ring.at(end - 1), ring.at(end))))
            windows[ring.key] = merged(windows.get(ring.key, ()), around)
        return windows

    def _compare(self, ring: Ring, other: Ring) -> None:
        number = min(ring.issued, other.issued)
        if self.diverged_at is not None:
            number = min(number, self.diverged_at - 1)
        if ring is other or self._agreed.get(ring.key) == (other.key, number):
            return
        ours, theirs = ring.at(number), other.at(number)
        if differ(ours, theirs):
            self.note_difference(ring, other)
        elif ours and theirs:
            self._agreed[ring.key] = other.key, number
