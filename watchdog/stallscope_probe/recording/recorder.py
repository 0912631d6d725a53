"""The hot path: turns operations, waits and steps into journal records, with no lock and no system call."""

import hashlib
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from sys import _getframe
from time import monotonic_ns
from types import FrameType
from typing import Any

from stallscope_probe.journal import layout
from stallscope_probe.journal.codes import Unrecorded
from stallscope_probe.journal.layout import (
    BUSY,
    CHECK_SALT,
    DIGEST_FACTOR,
    DIGEST_MODULUS,
    OPENS_STEP,
    PROGRESS,
    WAIT,
    WAIT_SINCE,
    Phase,
    StepKind,
)
from stallscope_probe.journal.writer import Journal
from stallscope_probe.recording.call_sites import frames_of, locate
from stallscope_probe.recording.lanes import Channel, Group

Form = tuple[str, str, Any, str | None, int]
"""What ranks must agree on besides the size: kind, transport, dtype, reduce op, and root (-1 for none)."""

_pack_operation = layout.OPERATION.pack_into
_OPERATION_SIZE = layout.OPERATION.size
_MAX_RPC_NAMES = 256


class _Listing:
    """A graph's operations as the journal lists them, for as long as some graph has them."""

    def __init__(self, graph: int) -> None:
        self.graph = graph


@dataclass(frozen=True, slots=True)
class Replay:
    """What one graph does to one group: `digest * factor + term` is the digest that eager execution would give."""

    group: Group
    graph: int
    length: int
    factor: int
    term: int
    listing: _Listing | None = None
    last: tuple[int, int] | None = None
    """Of a graph that the journal has no room to list: its last call and size, under which a replay is recorded."""


class Place:
    """A call site, and what is needed to recognise it without walking the stack.

    `following` and `alternative` are the last two that came next: a layer's all-reduce leads to the next layer's, and
    the last layer's to the logits.
    """

    def __init__(self, form: Form, site: FrameType, caller: FrameType, depth: int, caller_depth: int) -> None:
        self.form, self.depth, self.caller_depth = form, depth, caller_depth
        self.code, self.index = site.f_code, site.f_lasti
        self.caller_code, self.caller_index = caller.f_code, caller.f_lasti
        self.call = self.signature = 0
        self.following = self.alternative = self


class Recorder:
    group_type, place_type = Group, Place

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.words = journal.words
        self._memory = journal.memory
        self.roles: list[str] = []
        self.thread = threading.get_ident()
        self.step = self.round = self.sent = self.received = 0
        self.marks_openings = self.is_closed = False
        self.captured: list[tuple[Group, int, int, int]] | None = None
        self.is_capturing: Callable[[], bool] = bool
        self.outputs: deque[tuple[int, Any]] = deque(maxlen=1024)
        """The latest scheduler outputs, by step. The helper thread drops those that are a few seconds old."""
        self.scheduler: Any = None
        self.scheduled_at = self.finished_requests = 0
        self.started_request: tuple[str, int] | None = None
        """The id and priority of the last that the scheduler took up."""
        self.hand_overs: dict[layout.HandOver, Any] = {}
        self._rpcs: dict[str, int] = {}
        self.marks: set[str] = set()
        self._step = [0] * 10
        self._draft_flags = 0
        self._calls: dict[tuple[object, ...], tuple[int, int]] = {}
        self._places: dict[tuple[object, ...], Place] = {}
        self._graphs = weakref.WeakValueDictionary[tuple[tuple[int, int], ...], _Listing]()
        self._graph_ids = itertools.count()

    def new_group(self, name: str, size: int, index: int, *, required: bool) -> Group:
        return self.group_type(self.journal, name, size, index, required=required)

    def new_channel(self, key: str, **details: Any) -> Channel:
        return Channel(self.journal, key, **details)

    def operation(self, group: Group, form: Form, size: int) -> int:
        """Records an operation that is about to be issued, and returns the word for waiting on it."""
        # Walking the stack costs more than all the rest, so the calls that followed the last one are tried first.
        last = group.latest
        for place in (last.following, last.alternative) if last else ():
            try:
                site, caller = _getframe(place.depth), _getframe(place.caller_depth)
            except ValueError:  # the stack is shallower
                continue
            if (
                caller.f_lasti == place.caller_index
                and site.f_lasti == place.index
                and caller.f_code is place.caller_code
                and site.f_code is place.code
                and form == place.form
            ):
                break
        else:
            place = self._place(form, *locate())
            if last:
                last.following, last.alternative = place, last.following
        group.latest = place
        if self.captured is not None and self._capture(group, place, size):
            return 0
        group.digest = (group.digest * DIGEST_FACTOR + (place.signature + size)) % DIGEST_MODULUS
        return self._append(group, 1, place.call, size)

    def mark_device(self) -> None:
        """Does nothing, until device marks are set up in its place."""

    def replay(self, replay: Replay, *, foreground: bool = True) -> None:
        group = replay.group
        if not foreground:
            self.words[group.word + layout.LANE_BACKGROUND] += replay.length
            return
        group.digest = (group.digest * replay.factor + replay.term) % DIGEST_MODULUS
        if replay.last is None:
            self._append(group, replay.length, replay.graph | layout.REPLAY, replay.length)
        else:
            self._append(group, replay.length, *replay.last)

    def begin_capture(self, is_capturing: Callable[[], bool]) -> None:
        """The stream is asked at each operation, since a capture that fails may never be ended."""
        self.captured, self.is_capturing = [], is_capturing

    def end_capture(self) -> tuple[Replay, ...]:
        by_group: dict[Group, list[tuple[int, int, int]]] = {}
        for group, call, size, signature in self.captured or ():
            by_group.setdefault(group, []).append((call, size, signature))
        self.captured = None
        return tuple(self._new_replay(group, operations) for group, operations in by_group.items())

    def begin_wait(self, word: int) -> None:
        self.words[WAIT_SINCE] = monotonic_ns()
        self.words[WAIT] = word

    def break_wait(self) -> None:
        """Keeps the wait that an exception ended, which is all that is left of a deadlock after a timeout.

        Once the process has failed or is ending, later waits break only as a result, and the first is kept.
        """
        words = self.words
        if words[WAIT] and not (self.marks and words[layout.BROKEN_WAIT]):
            words[layout.BROKEN_WAIT] = 0
            words[layout.BROKEN_WAIT_SINCE] = words[WAIT_SINCE]
            words[layout.BROKEN_WAIT] = words[WAIT]

    @property
    def has_broken_wait(self) -> bool:
        return bool(self.words[layout.BROKEN_WAIT])

    def forget_broken_wait(self) -> None:
        self.words[layout.BROKEN_WAIT] = 0

    def touch(self) -> None:
        self.words[PROGRESS] = monotonic_ns()

    def begin_work(self) -> int:
        """Marks the process busy, and returns what `end_work` takes, since such calls nest."""
        outer, self.words[BUSY] = self.words[BUSY], 1
        return outer

    def end_work(self, outer: int) -> None:
        self.words[BUSY] = outer
        self.words[PROGRESS] = monotonic_ns()

    def scheduled(self, tokens: int) -> None:
        self.words[layout.SCHEDULES] += 1
        if tokens:
            self.words[PROGRESS] = self.scheduled_at = monotonic_ns()

    def begin_rpc(self, name: str) -> None:
        if name not in self._rpcs and len(self._rpcs) < _MAX_RPC_NAMES:
            self._rpcs[name] = len(self._rpcs) + 1
            self.journal.add_fact("rpc", id=self._rpcs[name], name=name[:80])
        self.words[layout.RPC] = self._rpcs.get(name, 0)

    def begin_task(self) -> None:
        self.words[PROGRESS] = self.words[layout.TASK_SINCE] = monotonic_ns()

    def end_task(self) -> None:
        if self.words[layout.TASK_SINCE]:
            self.words[PROGRESS] = monotonic_ns()
            self.words[layout.TASK_SINCE] = 0

    @property
    def has_task(self) -> bool:
        return bool(self.words[layout.TASK_SINCE])

    @property
    def is_busy(self) -> bool:
        return bool(self.words[BUSY])

    def outside_operation(self) -> None:
        if self.has_task:
            self.words[PROGRESS] = self.words[layout.OUTSIDE_AT] = monotonic_ns()

    def blind_spot(self, code: Unrecorded, text: str) -> None:
        """`text` follows the process's name."""
        self.journal.add_fact("blind_spot", text=text, code=str(code))

    @property
    def phase(self) -> int:
        return self.words[layout.PHASE]

    def enter_phase(self, phase: Phase) -> None:
        self.words[layout.PHASE] = phase
        self.touch()

    def open_step(self, kind: StepKind, tokens: int, requests: int) -> None:
        if kind != StepKind.REAL:
            self._leave_real_step()
        self.step += 1
        self._draft_flags = 0
        self.words[PROGRESS] = now = monotonic_ns()
        self._step = [self.step, kind, tokens, requests, self.received, now, 0, 0, 0, 0]
        self._write_step()
        self.words[layout.STEP_SERIAL] = self.step
        self.words[layout.REAL_STEPS if kind == StepKind.REAL else layout.DUMMY_STEPS] += 1

    def forward_pass(self, *, draft: bool) -> None:
        if self.step:
            self._step[7 if draft else 6] += 1
            self._draft_flags = self._step[7] << layout.DRAFT_PASS_SHIFT if draft else 0
            self._write_step()

    def empty_step(self) -> None:
        self.words[layout.EMPTY_STEPS] += 1
        if self.step:
            self._leave_real_step()
            self._step[8] += 1
            self._write_step()

    def _leave_real_step(self) -> None:
        if self._step[1] == StepKind.REAL and not self._step[8]:
            self.words[layout.LEFT_REAL_STEP] = monotonic_ns()

    @property
    def is_undrafted(self) -> bool:
        return self._step[1] == StepKind.REAL and not self._step[7]

    def skipped_drafter(self, longest_request: int) -> None:
        self._step[9] = longest_request
        self._write_step()

    def _write_step(self) -> None:
        check = CHECK_SALT
        for word in self._step:
            check ^= word
        offset = layout.STEPS_OFFSET + self.step % layout.STEP_CAPACITY * layout.STEP.size
        layout.STEP.pack_into(self._memory, offset, *self._step, check)

    def _capture(self, group: Group, place: Place, size: int) -> bool:
        """A CPU collective in the midst of a capture really runs, and is not replayed."""
        if self.captured is None or place.form[1] in layout.HOST_TRANSPORTS or not self.is_capturing():
            return False
        self.captured.append((group, place.call, size, place.signature + size))
        return True

    def _append(self, group: Group, length: int, flags: int, size: int) -> int:
        step = self.step
        if group.step != step:
            group.step = step
            if group.lockstep and self.marks_openings:
                group.openings = layout.advance(group.openings, group.count + 1)
                flags |= OPENS_STEP
        flags |= self._draft_flags
        group.count = number = group.count + length
        group.records = records = group.records + 1
        digest, openings, engine_round, sent = group.digest, group.openings, self.round, self.sent
        words = self.words
        words[PROGRESS] = words[WAIT_SINCE] = now = monotonic_ns()
        _pack_operation(
            self._memory,
            group.ring + records % group.capacity * _OPERATION_SIZE,
            number, digest, openings, flags, size, now, step, engine_round, sent,
            step ^ engine_round ^ sent ^ size ^ number ^ flags ^ now ^ digest ^ openings ^ group.salt,
        )  # fmt: skip
        word = group.word
        words[word + 1] = records
        words[word] = number
        return group.wait + number

    def _place(self, form: Form, site: FrameType, caller: FrameType, depth: int, caller_depth: int) -> Place:
        # A place holds its code objects, so their ids are never reused.
        key = (form, id(site.f_code), site.f_lasti, id(caller.f_code), caller.f_lasti)
        place = self._places.get((key, depth, caller_depth))
        if place is None:
            place = self.place_type(form, site, caller, depth, caller_depth)
            place.call, place.signature = self._calls.get(key) or self._new_call(key, form, site, caller)
            if key in self._calls:  # otherwise the journal has no room for more sites, and neither should we
                self._places[key, depth, caller_depth] = place
        return place

    def _new_call(self, key: tuple[object, ...], form: Form, site: FrameType, caller: FrameType) -> tuple[int, int]:
        frames = frames_of(site, caller)
        if self.journal.is_crowded:
            key, frames = (form,), []
            if key in self._calls:
                return self._calls[key]
        kind, transport, dtype, reduce_op, root = form
        fields = {
            "kind": kind,
            "transport": transport,
            "dtype": None if dtype is None else str(dtype).removeprefix("torch."),
            "reduce_op": reduce_op,
            "root": None if root < 0 else root,
        }
        signature = int.from_bytes(hashlib.blake2b(repr(fields).encode(), digest_size=7).digest(), "little")
        call = len(self._calls)
        self.journal.add_fact("call", id=call, signature=signature, site=frames, **fields)
        self._calls[key] = call, signature
        return call, signature

    def _new_replay(self, group: Group, operations: list[tuple[int, int, int]]) -> Replay:
        listed = tuple((call, size) for call, size, _ in operations)
        term, factor = 0, pow(DIGEST_FACTOR, len(listed), DIGEST_MODULUS)
        for _, _, signature in operations:
            term = layout.advance(term, signature)
        if listing := self._graphs.get(listed) or self._new_listing(listed):
            return Replay(group, listing.graph, len(listed), factor, term, listing)
        self.blind_spot(
            Unrecorded.JOURNAL_FULL,
            "has too many CUDA graphs to list their collectives, so the later graphs are compared only as a whole",
        )
        return Replay(group, 0, len(listed), factor, term, last=listed[-1])

    def _new_listing(self, listed: tuple[tuple[int, int], ...]) -> _Listing | None:
        if self.journal.is_crowded:
            return None
        listing = self._graphs[listed] = _Listing(next(self._graph_ids))
        self.journal.add_fact("graph", id=listing.graph, operations=listed)
        self.journal.lend_graph(listing, listing.graph)
        return listing
