"""Reads one journal, trusting nothing in it. It uses pread, since a mapped file that shrinks kills its reader."""

import array
import contextlib
import fcntl
import os
import stat
import struct
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from pydantic import ConfigDict, TypeAdapter

from stallscope.model.diagnosis import NamedStack
from stallscope.model.outcomes import Outcomes, RequestKind, Stage, UnansweredRequest
from stallscope.model.rescue import Rescued
from stallscope.model.snapshot import (
    Backlog,
    Channel,
    Frame,
    Mark,
    Membership,
    Phase,
    Process,
    StalledRequest,
    Wait,
    WaitKind,
)
from stallscope.sources.facts import (
    DamagedJournal,
    Facts,
    MarkNote,
    OutcomesNote,
    StackNote,
    StacksNote,
    unframe,
)
from stallscope.sources.rings import OperationRing
from stallscope.sources.steps import StepRing
from stallscope_probe.journal import layout

_FLOCK = struct.Struct("hhqqi4x")
_PHASES: tuple[Phase, ...] = get_args(Phase)
_CAUSES: tuple[Literal["signal", "teardown", "exit", "raise"], ...] = ("signal", "teardown", "exit", "raise")
_WAIT_KINDS = {kind.value: WaitKind[kind.name] for kind in layout.WaitKind}
_RESCUED = TypeAdapter(dict[str, list[Rescued]])
_OUTPUTS = TypeAdapter(list[dict[str, Any]])
_STALLED = TypeAdapter(tuple[StalledRequest, ...], config=ConfigDict(allow_inf_nan=False))
_HAND_OVERS = {layout.FIRST_HAND_OVER + each: each.name.lower() for each in layout.HandOver}

_Note = TypeVar("_Note")
_ATTEMPTS = 3
_HEARTBEAT_SECONDS = 0.5
_SAME_CLOCK_SECONDS = 0.01

UNREADABLE = (OSError, DamagedJournal, ValueError, KeyError, TypeError, OverflowError, RecursionError)


class JournalFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = open(path, "rb", buffering=0, opener=_open_plain_file)  # noqa: SIM115
        self._fd = self._file.fileno()
        self.facts = Facts(path.name.removesuffix(layout.SUFFIX), os.fstat(self._fd).st_uid)
        self.steps = StepRing(self._fd)
        self.rings: dict[int, OperationRing] = {}
        self._marks: dict[str, Mark] = {}
        self._notes_seen = 0
        self._channels_as_of = (0, 0)
        self._known_channels: dict[int, tuple[array.array[int], Channel | None]] = {}
        self._unanswered = OutcomesNote()
        self._killed_at: float | None = None
        """The only field that another thread than the reader's may set."""
        self._final: Process | None = None

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def holder(self) -> int | None:
        """The PID that holds the journal's lock, as our namespace sees it (0 if hidden); None once it has died."""
        if self._final is not None:
            return None
        answer = fcntl.fcntl(self._fd, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0))
        kind, _, _, _, pid = _FLOCK.unpack(answer)
        return None if kind == fcntl.F_UNLCK else max(0, int(pid))

    @property
    def is_final(self) -> bool:
        """It has been read since its writer died."""
        return self._final is not None

    @property
    def is_misnamed(self) -> bool:
        """It was made under another name, as far as has been read."""
        return self.facts.name not in (None, self.facts.identity.key)

    def mark_kill(self) -> None:
        """Notes that we are about to kill the writer, also for other readers, so that none takes it for a crash."""
        now = time.monotonic_ns()
        self._killed_at = self._killed_at or now / 1e9
        with contextlib.suppress(OSError):  # a link holds the time without a page, which a full tmpfs would refuse
            self.path.with_suffix(layout.KILL_SUFFIX).symlink_to(str(now))

    def read(self, holder: int | None) -> Process:
        """The process with its counters. Its groups are in the order of `rings`, and have no operations yet."""
        if self._final is not None:
            return self._final
        first, second = self._two_readings()
        first[layout.HEARTBEAT], first[layout.COMPUTED_AT] = second[layout.HEARTBEAT], second[layout.COMPUTED_AT]
        steady = first == second
        # Either reading may have caught a word half written, or be out of date; the lower count is always safe.
        words = first if steady else array.array("Q", map(min, first, second))
        marks = self._read_marks(second, dead=holder is None)
        unmarked = frozenset({"stops"}) if holder is None and self._has_lost_stop_file() else frozenset()
        process = Process(
            name=self.facts.identity.name,
            identity=self.facts.identity,
            alive=holder is not None,
            pid=holder or None,
            phase=_PHASES[min(words[layout.PHASE], len(_PHASES) - 1)],
            blind=_blind(second[layout.BLIND]) | unmarked,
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
            marks=marks,
            device_issued=words[layout.MARKS_ISSUED],
            device_finished=second[layout.MARKS_FINISHED],
            hand_overs=_hand_overs(words),
            rpc=self.facts.rpcs.get(second[layout.RPC]),
            task_since=second[layout.TASK_SINCE] / 1e9 or None,
            computed_at=second[layout.COMPUTED_AT] / 1e9,
            outside_at=second[layout.OUTSIDE_AT] / 1e9,
            paused=bool(second[layout.PAUSED]),
            outcomes=self._outcomes(second),
        )
        process = _without_survived_wait(process)
        if holder is None:
            self._final = process
        return process

    def stack(self) -> tuple[float, tuple[Frame, ...]] | None:
        """The stack that the probe's helper thread last saw, and when."""
        note = self._valid_note("stack", StackNote.model_validate)
        return (note.at / 1e9, note.frames) if note else None

    def stacks(self, of: Literal["threads", "tasks"]) -> tuple[float, tuple[NamedStack, ...]] | None:
        """The stacks of all threads or tasks that the probe's helper thread last saw, and when."""
        note = self._valid_note(of, StacksNote.model_validate)
        return (note.at / 1e9, tuple(NamedStack(s.name, s.frames, s.count) for s in note.stacks)) if note else None

    def rescued(self) -> list[Rescued]:
        """What an API server last did on the orders of rescue, oldest first."""
        return (self._valid_note("rescue", _RESCUED.validate_python) or {}).get("actions", [])

    def scheduler_outputs(self) -> list[dict[str, Any]]:
        return self._valid_note("scheduler", _OUTPUTS.validate_python) or []

    def ask_for_output(self, step: int) -> None:
        """Has the probe note the scheduler output of a step of the last few seconds."""
        link = self.path.with_suffix(layout.STEP_SUFFIX)
        with contextlib.suppress(OSError):
            link.unlink(missing_ok=True)
            link.symlink_to(str(step))

    def _valid_note(self, name: str, validate: Callable[[Any], _Note]) -> _Note | None:
        try:
            return validate(self._note(name))
        except UNREADABLE:
            return None

    def _outcomes(self, words: "array.array[int]") -> Outcomes | None:
        if words[layout.BLIND] & layout.Blind.REQUESTS.value:
            return None
        if not words[layout.OUTCOMES]:
            stalled = self._valid_note("requests", _STALLED.validate_python) if words[layout.STALLED_REQUESTS] else ()
            return _outcomes_before_0_3(words, stalled) if stalled else None
        if words[layout.OUTCOMES] == layout.SOME_UNANSWERED:
            # While the note is being rewritten, the last one stands.
            self._unanswered = self._valid_note("outcomes", OutcomesNote.model_validate) or self._unanswered
        elif self._unanswered.unanswered:
            self._unanswered = OutcomesNote()
        return Outcomes(
            self._unanswered.unanswered,
            self._unanswered.blocked_pool,
            answered_arrival=words[layout.ANSWERED_ARRIVAL] / 1e9,
            moving_arrival=words[layout.MOVING_ARRIVAL] / 1e9,
            engines=words[layout.ENGINES],
            canaries=words[layout.CANARIES],
            queue_moved_at=words[layout.QUEUE_MOVED_AT] / 1e9,
            held_at=words[layout.ENGINE_HELD_AT] / 1e9,
        )

    def _two_readings(self) -> tuple["array.array[int]", "array.array[int]"]:
        """Of the words, with facts that fit them: a lane that changed hands meanwhile holds another group's counts."""
        self._read_facts()
        for _ in range(_ATTEMPTS):
            first, second, known = self._words(), self._words(), (self.facts.edition, self.facts.forgotten)
            if (second[layout.FACT_EDITION], second[layout.FACT_BYTES]) != (self.facts.edition, self.facts.consumed):
                self._read_facts()
            if known == (self.facts.edition, self.facts.forgotten):
                return first, second
        lanes = slice(layout.FIRST_LANE_WORD, None)
        del first[lanes], second[lanes]  # groups come and go too fast to be seen in this reading
        return first, second

    def _read_facts(self) -> None:
        for _ in range(_ATTEMPTS):
            edition, used = self._facts_extent()
            start = self.facts.consumed if edition == self.facts.edition else 0
            if used <= start:
                return
            data = self._exactly(used - start, layout.FACTS_OFFSET + start)
            if edition % 2 == 0 and edition == self._facts_extent()[0]:
                if edition != self.facts.edition:
                    self.facts, self.rings = Facts(self.facts.identity.key, self.facts.identity.uid, edition), {}
                self.facts.extend(data)
                return
            time.sleep(0.001)
        raise DamagedJournal("the probe is rewriting it")

    def _facts_extent(self) -> tuple[int, int]:
        """Their edition, and their length in bytes."""
        head = self._exactly(8 * (layout.FACT_EDITION + 1), 0)
        magic, version = layout.HEADER.unpack_from(head)
        if magic != layout.MAGIC:
            raise DamagedJournal("it is not a stallscope journal")
        if version not in (layout.VERSION, layout.REUSING_VERSION):
            raise DamagedJournal(f"its format {version} is not one that this sidecar knows; upgrade the sidecar")
        words = array.array("Q", head)
        return words[layout.FACT_EDITION], min(words[layout.FACT_BYTES], layout.FACTS_SIZE)

    def _exactly(self, size: int, offset: int) -> bytes:
        data = os.pread(self._fd, size, offset)
        if len(data) != size:
            raise DamagedJournal("the file is truncated")
        return data

    def _words(self) -> "array.array[int]":
        return array.array("Q", self._exactly(8 * layout.lane_word(self.facts.lanes), 0))

    def _groups(self, words: "array.array[int]", latest: "array.array[int]") -> tuple[Membership, ...]:
        rings, groups = {}, []
        for lane, group in self.facts.groups.items():
            word = layout.lane_word(lane)
            if word >= len(words):
                continue
            known = self.rings.get(lane)
            ring = rings[lane] = (
                known if known and known.group is group else OperationRing(self._file, self.facts, group)
            )
            ring.advance(latest[word + layout.LANE_RECORDS], words[word + layout.LANE_COUNT])
            shared = self.facts.group_ids.get(lane)
            background = latest[word + layout.LANE_BACKGROUND]
            counts = (group.size, group.index, ring.issued)
            groups.append(Membership(shared, group.name, *counts, (), background, group.required))
        self.rings = rings
        return tuple(groups)

    def _channels(self, words: "array.array[int]") -> tuple[Channel, ...]:
        """An engine has a queue for each worker, of which only one or two carry anything in a step."""
        if self._channels_as_of != (as_of := (self.facts.edition, self.facts.consumed)):
            self._channels_as_of, self._known_channels = as_of, {}
        channels = []
        for lane in self.facts.channels:
            word = layout.lane_word(lane)
            counts, known = words[word : word + 3], self._known_channels.get(lane)
            if known is None or known[0] != counts:
                known = self._known_channels[lane] = counts, self._channel(lane, counts)
            if known[1]:
                channels.append(known[1])
        return tuple(channels)

    def _channel(self, lane: int, counts: "array.array[int]") -> Channel | None:
        fact, shared = self.facts.channels[lane], self.facts.channel_id(lane)
        if shared is None or not counts:
            return None
        begun, passed, background = counts
        peer = None if fact.group is None else (self.facts.group_ids[fact.group], fact.peer)
        return Channel(shared, fact.writes, begun, passed, background, peer)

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

    def _read_marks(self, words: "array.array[int]", *, dead: bool) -> tuple[Mark, ...]:
        if dead or words[layout.NOTE_SERIAL] != self._notes_seen:
            self._notes_seen = words[layout.NOTE_SERIAL]
            for cause in _CAUSES:
                if cause not in self._marks and (content := self._note(cause)):
                    self._marks[cause] = _mark(cause, MarkNote.model_validate(content))
        if dead and "signal" not in self._marks and (at := self._fatal_signal(words)) is not None:
            self._marks["signal"] = Mark("signal", at)
        killed_at = self._killed_at
        if dead and not killed_at and self._beside(layout.KILL_SUFFIX):
            with contextlib.suppress(OSError, ValueError):
                killed_at = int(os.readlink(self.path.with_suffix(layout.KILL_SUFFIX))) / 1e9
        return (*self._marks.values(), *([Mark("signal", killed_at, by_sidecar=True)] if killed_at else ()))

    def _fatal_signal(self, words: "array.array[int]") -> float | None:
        """When a SIGTERM without a handler ended the process, which leaves a few bytes in the stop file.

        The file's time is the wall clock's. If that may have stepped, the process's last sign of life stands in.
        """
        if not (found := self._beside(layout.STOP_SUFFIX)) or not found.st_size:
            return None
        offset = words[layout.WALL_OFFSET] / 1e9 or self.facts.wall_offset
        at, last_seen = found.st_mtime - offset, max(words[layout.HEARTBEAT], words[layout.PROGRESS]) / 1e9
        has_stepped = abs(time.time() - time.monotonic() - offset) > _SAME_CLOCK_SECONDS
        latest = last_seen + _HEARTBEAT_SECONDS if has_stepped else time.monotonic()
        return at if last_seen - _HEARTBEAT_SECONDS <= at <= latest else last_seen

    def _has_lost_stop_file(self) -> bool:
        return self.facts.has_stop_file and not self._marks and not self._beside(layout.STOP_SUFFIX)

    def _beside(self, suffix: str) -> os.stat_result | None:
        """A file that goes with the journal. Anyone may write to the folder, so a stranger's does not count."""
        try:
            found = self.path.with_suffix(suffix).lstat()
        except OSError:
            return None
        return found if found.st_uid in (self.facts.identity.uid, os.geteuid(), 0) else None


def _mark(cause: Literal["signal", "teardown", "exit", "raise"], note: MarkNote) -> Mark:
    is_whole = note.alive is not None and len(note.alive) < layout.MAX_ROLL_CALL  # older probes cut it off there
    alive = frozenset(note.alive or ()) if is_whole else None
    dead = None if note.dead is None else frozenset(note.dead)
    return Mark(cause, note.at / 1e9, alive, note.error, note.site, note.in_wait, note.marks_signals, dead)


def _without_survived_wait(process: Process) -> Process:
    """A wait that an exception broke says nothing once the process has caught that exception and gone on."""
    if (wait := process.broken_wait) is None:
        return process
    raised = process.mark("raise")
    if raised and raised.in_wait:
        went_on = any(wait.since < step.opened < raised.at for step in process.steps)
    else:
        went_on = (
            any(step.opened > wait.since for step in process.steps[-1:])
            or any(side.id == wait.target and side.issued > wait.number for side in process.groups)
            or any(
                e.id == wait.target and e.is_queue and not e.writes and e.passed >= wait.number
                for e in process.channels
            )
        )
    if not went_on:
        return process
    return process._replace(broken_wait=None, marks=tuple(replace(mark, in_wait=False) for mark in process.marks))


def _open_plain_file(path: str, flags: int) -> int:
    if not stat.S_ISREG(os.lstat(path).st_mode):
        raise DamagedJournal("it is not a plain file")
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def _blind(mask: int) -> frozenset[str]:
    return frozenset(str(family.name).lower() for family in layout.Blind if mask & family) if mask else frozenset()


def _hand_overs(words: "array.array[int]") -> dict[str, float | None]:
    return {
        name: None if words[word] == layout.HAND_OVER_MOVES else words[word] / 1e9
        for word, name in _HAND_OVERS.items()
        if words[word]
    }


def _outcomes_before_0_3(words: "array.array[int]", stalled: tuple[StalledRequest, ...]) -> Outcomes:
    """Such a journal lists only the requests that its scheduler has set aside, and not their kinds."""
    now = words[layout.HEARTBEAT] / 1e9
    kind = RequestKind.REMOTE_KV if words[layout.REMOTE_KV_REQUESTS] else RequestKind.GRAMMAR
    requests = (
        UnansweredRequest(
            kind, Stage.SET_ASIDE, now - old.age_seconds, now - old.still_seconds, id=old.id, state=old.state
        )
        for old in stalled
    )
    return Outcomes(tuple(requests), answered_arrival=words[layout.STARVED_SINCE] / 1e9)


def _backlog(words: "array.array[int]") -> Backlog:
    return Backlog(
        requests=words[layout.REQUESTS],
        starved_since=words[layout.STARVED_SINCE] / 1e9 or None,
        remote_kv=words[layout.REMOTE_KV_REQUESTS],
        oldest_seconds=words[layout.OLDEST_REQUEST_MS] / 1e3,
        schedules=words[layout.SCHEDULES],
        nothing_to_run_at=words[layout.NOTHING_TO_RUN_AT] / 1e9,
        thrashing_since=words[layout.THRASHING_SINCE] / 1e9 or None,
    )
