"""Reads one journal, trusting nothing in it. It uses pread, since a mapped file that shrinks kills its reader."""

import array
import fcntl
import os
import stat
import struct
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import TypeAdapter

from stallscope.model.snapshot import Backlog, Channel, Frame, Mark, Membership, Phase, Process, Wait, WaitKind
from stallscope.sources.facts import DamagedJournal, Facts, MarkNote, StackNote, frames, unframe
from stallscope.sources.rings import OperationRing
from stallscope.sources.steps import StepRing
from stallscope_probe.journal import layout

_FLOCK = struct.Struct("hhqqi4x")
_PHASES: tuple[Phase, ...] = get_args(Phase)
_CAUSES: tuple[Literal["signal", "teardown", "exit", "raise"], ...] = ("signal", "teardown", "exit", "raise")
_WAIT_KINDS = {kind.value: WaitKind[kind.name] for kind in layout.WaitKind}
_OUTPUTS = TypeAdapter(list[dict[str, Any]])

UNREADABLE = (OSError, DamagedJournal, ValueError, KeyError, TypeError, OverflowError, RecursionError)


class JournalFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = open(path, "rb", buffering=0, opener=_open_plain_file)  # noqa: SIM115
        self._fd = self._file.fileno()
        self.facts = Facts(path.name.removesuffix(layout.SUFFIX))
        self.steps = StepRing(self._fd)
        self.rings: dict[int, OperationRing] = {}
        self._marks: dict[str, Mark] = {}
        self._notes_seen = 0
        self._last_words: Process | None = None

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def holder(self) -> int | None:
        """The PID that holds the journal's lock, as our namespace sees it (0 if hidden); None once it has died."""
        if self._last_words is not None:
            return None
        answer = fcntl.fcntl(self._fd, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0))
        kind, _, _, _, pid = _FLOCK.unpack(answer)
        return None if kind == fcntl.F_UNLCK else max(0, int(pid))

    def read(self, holder: int | None) -> Process:
        """The process with its counters. Its groups are in the order of `rings`, and have no operations yet."""
        if self._last_words is not None:
            return self._last_words
        self._read_facts()
        first, second = self._words(), self._words()
        first[layout.HEARTBEAT] = second[layout.HEARTBEAT]
        steady = first == second
        # Either reading may have caught a word half written, or be out of date; the lower count is always safe.
        words = first if steady else array.array("Q", map(min, first, second))
        if second[layout.FACT_BYTES] != self.facts.consumed:
            self._read_facts()
        process = Process(
            name=self.facts.identity.name,
            identity=self.facts.identity,
            alive=holder is not None,
            pid=holder or None,
            phase=_PHASES[min(words[layout.PHASE], len(_PHASES) - 1)],
            blind=_blind(second[layout.BLIND]),
            steady=steady,
            heartbeat=words[layout.HEARTBEAT] / 1e9,
            progress=max(first[layout.PROGRESS], second[layout.PROGRESS]) / 1e9,
            busy=bool(words[layout.BUSY]),
            wait=self._wait(words[layout.WAIT], words[layout.WAIT_SINCE]) if steady else None,
            broken_wait=self._wait(words[layout.BROKEN_WAIT], words[layout.BROKEN_WAIT_SINCE]) if steady else None,
            groups=self._groups(words, second),
            channels=self._channels(words),
            steps=self.steps.latest(second[layout.STEP_SERIAL]),
            real_steps=words[layout.REAL_STEPS],
            dummy_steps=words[layout.DUMMY_STEPS],
            empty_steps=words[layout.EMPTY_STEPS],
            left_real_step=second[layout.LEFT_REAL_STEP] / 1e9,
            backlog=_backlog(words),
            marks=self._read_marks(second[layout.NOTE_SERIAL], dead=holder is None),
            device_issued=words[layout.MARKS_ISSUED],
            device_finished=second[layout.MARKS_FINISHED],
        )
        if holder is None:
            self._last_words = process
        return process

    def stack(self) -> tuple[float, tuple[Frame, ...]] | None:
        """The stack that the probe's helper thread last saw, and when."""
        try:
            note = StackNote.model_validate(self._note("stack"))
        except UNREADABLE:
            return None
        return note.at / 1e9, frames(note.frames)

    def scheduler_outputs(self) -> list[dict[str, Any]]:
        try:
            return _OUTPUTS.validate_python(self._note("scheduler"))
        except UNREADABLE:
            return []

    def _read_facts(self) -> None:
        head = self._exactly(8 * (layout.FACT_BYTES + 1), 0)
        magic, version = layout.HEADER.unpack_from(head)
        if magic != layout.MAGIC:
            raise DamagedJournal("it is not a stallscope journal")
        if version != layout.VERSION:
            raise DamagedJournal(f"its format {version} is not one that this sidecar knows; upgrade the sidecar")
        used = min(int.from_bytes(head[-8:], "little"), layout.FACTS_SIZE)
        if used > self.facts.consumed:
            self.facts.extend(self._exactly(used - self.facts.consumed, layout.FACTS_OFFSET + self.facts.consumed))

    def _exactly(self, size: int, offset: int) -> bytes:
        data = os.pread(self._fd, size, offset)
        if len(data) != size:
            raise DamagedJournal("it is cut short")
        return data

    def _words(self) -> "array.array[int]":
        return array.array("Q", self._exactly(8 * layout.lane_word(self.facts.lanes), 0))

    def _groups(self, words: "array.array[int]", latest: "array.array[int]") -> tuple[Membership, ...]:
        rings, groups = {}, []
        for lane, group in self.facts.groups.items():
            word = layout.lane_word(lane)
            if word >= len(words):
                continue
            ring = rings[lane] = self.rings.get(lane) or OperationRing(self._file, self.facts, group)
            ring.advance(latest[word + layout.LANE_RECORDS], words[word + layout.LANE_COUNT])
            shared = self.facts.group_ids.get(lane)
            background = latest[word + layout.LANE_BACKGROUND]
            counts = (group.size, group.index, ring.issued)
            groups.append(Membership(shared, group.name, *counts, (), background, group.required))
        self.rings = rings
        return tuple(groups)

    def _channels(self, words: "array.array[int]") -> tuple[Channel, ...]:
        channels = []
        for lane, fact in self.facts.channels.items():
            word, shared = layout.lane_word(lane), self.facts.channel_id(lane)
            if shared is not None and word < len(words):
                begun, passed, background = words[word : word + 3]
                peer = None if fact.group is None else (self.facts.group_ids[fact.group], fact.peer)
                channels.append(Channel(shared, fact.writes, begun, passed, background, peer))
        return tuple(channels)

    def _wait(self, word: int, since: int) -> Wait | None:
        kind = _WAIT_KINDS.get((word & ~layout.WAIT_MAY_RETURN) >> layout.WAIT_KIND_SHIFT)
        if kind is None:
            return None
        lane = word >> layout.WAIT_LANE_SHIFT & layout.WAIT_LANE_MASK
        target = self.facts.group_ids.get(lane) if kind is WaitKind.COLLECTIVE else self.facts.channel_id(lane)
        if kind is WaitKind.RENDEZVOUS:
            target = None
        return Wait(kind, target, word & layout.WAIT_NUMBER_MASK, since / 1e9, not word & layout.WAIT_MAY_RETURN)

    def _note(self, name: str) -> Any:
        offset, size = layout.NOTES[name]
        length, _ = layout.FRAME.unpack(self._exactly(layout.FRAME.size, offset))
        found = unframe(os.pread(self._fd, min(size, layout.FRAME.size + length), offset))
        return found and found[0]

    def _read_marks(self, serial: int, *, dead: bool) -> tuple[Mark, ...]:
        if dead or serial != self._notes_seen:
            self._notes_seen = serial
            for cause in _CAUSES:
                if cause not in self._marks and (content := self._note(cause)):
                    note = MarkNote.model_validate(content)
                    alive = None if note.alive is None else frozenset(note.alive)
                    self._marks[cause] = Mark(
                        cause, note.at / 1e9, alive, note.error, frames(note.site), note.in_wait, note.marks_signals
                    )
        if dead and "signal" not in self._marks and (at := self._fatal_signal()) is not None:
            self._marks["signal"] = Mark("signal", at)
        return tuple(self._marks.values())

    def _fatal_signal(self) -> float | None:
        """When a SIGTERM without a handler ended the process, which leaves a word in the stop file."""
        try:
            found = self.path.with_suffix(layout.STOP_SUFFIX).lstat()
        except OSError:
            return None
        return found.st_mtime - self.facts.wall_offset if found.st_size else None


def _open_plain_file(path: str, flags: int) -> int:
    if not stat.S_ISREG(os.lstat(path).st_mode):
        raise DamagedJournal("it is not a plain file")
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def _blind(mask: int) -> frozenset[str]:
    return frozenset(str(family.name).lower() for family in layout.Blind if mask & family) if mask else frozenset()


def _backlog(words: "array.array[int]") -> Backlog:
    return Backlog(
        requests=words[layout.REQUESTS],
        starved_since=words[layout.STARVED_SINCE] / 1e9 or None,
        remote_kv=words[layout.REMOTE_KV_REQUESTS],
        oldest_seconds=words[layout.OLDEST_REQUEST_MS] / 1e3,
        schedules=words[layout.SCHEDULES],
    )
