"""Writes one process's journal."""

import json
import mmap
import threading
import time
import uuid
import zlib

from stallscope_probe.journal import folder, layout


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
        self._lock = threading.Lock()
        self._lanes = 0
        self._rings_end = layout.RINGS_OFFSET

    def add_fact(self, fact: str, /, **fields: object) -> None:
        framed = _frame({"fact": fact, **fields})
        with self._lock:
            used = self.words[layout.FACT_BYTES]
            if used + len(framed) > layout.FACTS_SIZE:
                raise JournalFull("the journal's table of facts is full")
            self._put(layout.FACTS_OFFSET + used, framed)
            self.words[layout.FACT_BYTES] = used + len(framed)

    @property
    def is_crowded(self) -> bool:
        """What is merely nice to have stays out of the last quarter of the facts."""
        return self.words[layout.FACT_BYTES] > layout.FACTS_SIZE * 3 // 4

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
            if self._lanes == layout.MAX_LANES:
                raise JournalFull("the journal's table of groups and queues is full")
            self._lanes += 1
            return self._lanes - 1

    def new_ring(self, wanted: int) -> tuple[int, int]:
        """The offset and capacity of a ring of operations; a small one when the wanted size does not fit."""
        with self._lock:
            for capacity in (wanted, layout.SMALL_RING):
                offset, end = self._rings_end, self._rings_end + capacity * layout.OPERATION.size
                if end <= layout.SIZE:
                    self._rings_end = end
                    return offset, capacity
        raise JournalFull("the journal has no room for another group")

    def _put(self, offset: int, data: bytes) -> None:
        self.memory[offset : offset + len(data)] = data


def _frame(content: object) -> bytes:
    body = json.dumps(content, separators=(",", ":")).encode()
    return layout.FRAME.pack(len(body), zlib.crc32(body)) + body
