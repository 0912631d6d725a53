"""Numbered sequences: the operations of a group, and the messages of a queue or a pair."""

import threading
from typing import Any

from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import WaitKind
from stallscope_probe.journal.writer import Journal


def wait_word(kind: WaitKind, lane: int = 0) -> int:
    """Add the number of what is waited for to get the journal's wait word."""
    return kind << layout.WAIT_KIND_SHIFT | lane << layout.WAIT_LANE_SHIFT


class Group:
    """This process's side of a group."""

    def __init__(self, journal: Journal, name: str, size: int, index: int, *, required: bool) -> None:
        """A `required` group has vLLM processes alone as members, so each of them should have a probe."""
        self.lockstep = layout.is_lockstep(name)
        wanted = layout.LARGE_RING if self.lockstep else layout.SMALL_RING
        self.ring, self.capacity = journal.new_ring(wanted, required=required)
        self.lane = journal.new_lane()
        journal.lend_lane(self, self.lane, (self.ring, self.capacity))
        generation = journal.generation(self.ring)
        self.salt = layout.CHECK_SALT ^ generation
        self.latest: Any = None
        """The recorder's note of where the last operation was called from."""
        self.word = layout.lane_word(self.lane)
        self.wait = wait_word(WaitKind.COLLECTIVE, self.lane)
        self.size, self.index = size, index
        self.count = self.records = self.digest = self.openings = self.step = 0
        self.pairs: dict[tuple[str, int, int, int], Channel] = {}
        journal.add_fact(
            "group",
            lane=self.lane,
            name=name,
            size=size,
            index=index,
            required=required,
            ring=self.ring,
            capacity=self.capacity,
            generation=generation,
        )


class Channel:
    """This process's end of a queue, or of one direction between two ranks."""

    def __init__(self, journal: Journal, key: str, *, writes: bool, group: Group | None = None, peer: int = 0) -> None:
        self.lane = journal.new_lane()
        journal.lend_lane(self, self.lane)
        self.wait = wait_word(WaitKind.WRITE if writes else WaitKind.READ, self.lane)
        self._words = journal.words
        self._word = layout.lane_word(self.lane)
        self._lock = threading.Lock()
        self.promised = self.passed = 0
        journal.add_fact("channel", lane=self.lane, key=key, writes=writes, group=group and group.lane, peer=peer)

    def promise(self) -> None:
        """A reply exists, though another thread has yet to write it."""
        with self._lock:
            self.promised += 1
            self._words[self._word + layout.LANE_COUNT] = max(self.promised, self.passed)

    def pass_one(self, *, foreground: bool) -> int:
        with self._lock:
            self.passed += 1
            if self.passed > self.promised:
                self._words[self._word + layout.LANE_COUNT] = self.passed
                if not foreground:
                    self._words[self._word + layout.LANE_BACKGROUND] += 1
            self._words[self._word + layout.LANE_RECORDS] = self.passed
            return self.passed
