"""Writes one process's journal, and reuses the room of groups, queues and graphs that are gone."""

import itertools
import json
import mmap
import os
import threading
import time
import uuid
import weakref
import zlib
from collections import deque
from collections.abc import Hashable

from stallscope_probe.journal import folder, layout

# An ended group stays in the journal for a while, since a peer may still be waiting in it.
_KEPT_ENDED_LANES = 16
# What groups that are not vLLM's own must leave, so that they never crowd out one that is.
_RINGS_KEPT_FREE = (layout.LARGE_RING + 8 * layout.SMALL_RING) * layout.OPERATION.size


class JournalFull(Exception):
    """One of the journal's fixed tables has no room left."""


class Journal:
    def __init__(self, directory: str) -> None:
        self.folder = directory
        self.name = f"{time.time_ns() // 1_000_000:013d}-{uuid.uuid4().hex[:12]}"
        self._fd = folder.create(directory, self.name)
        self.memory = mmap.mmap(self._fd, layout.SIZE)
        # struct.pack_into zeroes its target first, which a concurrent reader would see; a cast view does not.
        self.words = memoryview(self.memory)[: layout.WORDS_SIZE].cast("Q")
        self._lock = threading.RLock()
        self._facts: dict[Hashable, bytes] = {}
        """The facts that still hold, by their subjects."""
        self._fact_bytes, self._fact_room = 0, layout.FACTS_STEP
        self._lanes, self._free_lanes = 0, deque[int]()
        self._rings_end, self._free_rings = layout.RINGS_OFFSET, list[tuple[int, int]]()
        self._ring_uses: dict[int, int] = {}
        self._released = deque[tuple[str, int, tuple[int, int] | None]]()
        self._ended = deque[tuple[int, tuple[int, int] | None]]()
        self.add_fact("journal", name=self.name)

    def unlock(self) -> None:
        """From now on its writer counts as ended. The memory stays valid for whoever still writes to it."""
        with self._lock:
            fd, self._fd = self._fd, -1
            os.close(fd)

    def add_fact(self, fact: str, /, **fields: object) -> None:
        framed, subject = _frame({"fact": fact, **fields}), _subject(fact, fields)
        with self._lock:
            if fact != "identity" and self._facts.get(subject) == framed:
                return
            self._drop_fact(subject)
            self._append(framed)
            self._facts[subject] = framed
            self._fact_bytes += len(framed)

    @property
    def is_crowded(self) -> bool:
        """What is merely nice to have stays out of the last quarter of the facts."""
        with self._lock:
            self._collect()
            return self._fact_bytes > layout.FACTS_SIZE * 3 // 4

    def set_note(self, note: str, content: object) -> None:
        """Takes no lock, so a signal handler may call it."""
        offset, size = layout.NOTES[note]
        framed = _frame(content)
        if len(framed) > size:
            raise JournalFull(f"the {note} note is larger than its slot")
        self._put(offset, framed)
        self.words[layout.NOTE_SERIAL] = time.monotonic_ns()

    def new_lane(self) -> int:
        with self._lock:
            self._collect()
            if self._free_lanes:
                return self._free_lanes.popleft()
            if self._lanes == layout.MAX_LANES:
                raise JournalFull("the journal's table of groups and queues is full")
            self._lanes += 1
            return self._lanes - 1

    def new_ring(self, wanted: int, *, required: bool = True) -> tuple[int, int]:
        """The offset and capacity of a ring of operations; a small one when the wanted size does not fit."""
        with self._lock:
            self._collect()
            for capacity in (wanted, layout.SMALL_RING):
                if ring := self._find_ring(capacity, 0 if required else _RINGS_KEPT_FREE):
                    self._ring_uses[ring[0]] = self._ring_uses.get(ring[0], -1) + 1
                    return ring
        raise JournalFull("the journal has no room for another group")

    def generation(self, ring: int) -> int:
        """How many groups had the ring at this offset before its present one."""
        return self._ring_uses[ring]

    def lend_lane(self, owner: object, lane: int, ring: tuple[int, int] | None = None) -> None:
        """The lane and its ring come back once `owner`, through which alone they are written, is collected."""
        self._lend(owner, ("lane", lane, ring))

    def lend_graph(self, owner: object, graph: int) -> None:
        self._lend(owner, ("graph", graph, None))

    def _lend(self, owner: object, loan: tuple[str, int, tuple[int, int] | None]) -> None:
        # A finalizer may run on any thread and in the midst of any method here, so it only queues the loan.
        weakref.finalize(owner, self._released.append, loan).atexit = False

    def _collect(self) -> None:
        while self._released:
            kind, number, ring = self._released.popleft()
            if kind == "graph":
                self._drop_fact(("graph", number))
            else:
                self._ended.append((number, ring))
                self.add_fact("ended", lane=number)
            while len(self._ended) > _KEPT_ENDED_LANES:
                self._forget_oldest_lane()

    def _forget_oldest_lane(self) -> None:
        lane, ring = self._ended.popleft()
        for fact in ("group", "group_id", "channel", "ended"):
            self._drop_fact((fact, lane))
        self.words[layout.FORMAT] = layout.REUSING_VERSION
        self._append(_frame({"fact": "forgotten", "lane": lane}))
        for word in range(layout.lane_word(lane), layout.lane_word(lane + 1)):
            self.words[word] = 0
        self._free_lanes.append(lane)
        if ring:
            self._free_rings.append(ring)

    def _find_ring(self, capacity: int, kept_free: int) -> tuple[int, int] | None:
        """A free one, else a new one, else that of an ended group."""
        offset, size = self._rings_end, capacity * layout.OPERATION.size
        while not (free := [ring for ring in self._free_rings if ring[1] == capacity]):
            if offset + size + kept_free <= layout.SIZE and self._allocate(offset, size):
                self._rings_end += size
                return offset, capacity
            if not any(ring and ring[1] == capacity for _, ring in self._ended):
                return None
            self._forget_oldest_lane()
        self._free_rings.remove(free[0])
        return free[0]

    def _drop_fact(self, subject: Hashable) -> None:
        self._fact_bytes -= len(self._facts.pop(subject, b""))

    def _append(self, framed: bytes) -> None:
        used = self.words[layout.FACT_BYTES]
        if used + len(framed) > self._fact_room and 2 * self._fact_bytes < used:
            used = self._rewrite_facts()
        while used + len(framed) > self._fact_room:
            can_grow = self._fact_room < layout.FACTS_SIZE
            if can_grow and self._allocate(layout.FACTS_OFFSET + self._fact_room, layout.FACTS_STEP):
                self._fact_room += layout.FACTS_STEP
            elif self._fact_bytes < used:
                used = self._rewrite_facts()
            else:
                raise JournalFull("the journal's table of facts is full")
        self._put(layout.FACTS_OFFSET + used, framed)
        self.words[layout.FACT_BYTES] = used + len(framed)

    def _rewrite_facts(self) -> int:
        """Keeps only those that still hold. The edition is odd meanwhile, and a reader starts over when it changes."""
        kept, words = b"".join(self._facts.values()), self.words
        words[layout.FORMAT] = layout.REUSING_VERSION
        words[layout.FACT_EDITION] += 1
        self.memory[layout.FACTS_OFFSET : layout.FACTS_OFFSET + len(kept)] = kept
        words[layout.FACT_BYTES] = len(kept)
        words[layout.FACT_EDITION] += 1
        return len(kept)

    def _allocate(self, offset: int, size: int) -> bool:
        try:
            folder.allocate(self.folder, self.name, self._fd, offset, size)
        except OSError:
            return False
        return True

    def _put(self, offset: int, data: bytes) -> None:
        self.memory[offset : offset + len(data)] = data


_unique = itertools.count()


def _subject(fact: str, fields: dict[str, object]) -> Hashable:
    """What a fact is about. A later fact about the same subject takes its place."""
    if fact == "identity":
        return fact, *fields
    about = next((fields[name] for name in ("lane", "id", "text") if name in fields), None)
    return (fact, about) if isinstance(about, int | str) else next(_unique)


def _frame(content: object) -> bytes:
    body = json.dumps(content, separators=(",", ":")).encode()
    return layout.FRAME.pack(len(body), zlib.crc32(body)) + body
