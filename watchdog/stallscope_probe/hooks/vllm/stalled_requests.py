"""Finds the requests that do not move. The helper thread looks at the scheduler's table about once a second."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stallscope_probe.hooks.vllm import releases, scheduler_output
from stallscope_probe.journal.layout import RequestKind, Stage
from stallscope_probe.recording.ledger import Ledger, Unanswered, Way

_MAX_TABLE = 8192
_MAX_RUNNING = 64
_MAX_WAITING = 256
_MAX_UNANSWERED = 16
# A scheduler may reorder its queue a little, or pass over a request for a step or two.
_LEAST_OVERTAKINGS = 2
_LEAST_PREEMPTIONS = 2
_ROOMY_KV_USAGE = 0.5


class Stalled(NamedTuple):
    are_all: bool = False
    """The scheduler runs, and has none but requests that it is known to leave aside."""
    thrashing_since: int = 0
    """Since when it has only preempted and recomputed."""


@dataclass(slots=True)
class _Tracked:
    request: Any
    first_seen: int
    state: str
    outputs: int
    computed: int
    """The most that it has ever had, since a preempted request computes the same tokens again."""
    preemptions: int
    still_ns: int = 0
    overtakings: int = 0

    @property
    def is_set_aside(self) -> bool:
        return self.state in releases.BLOCKED_STATES or self.overtakings >= _LEAST_OVERTAKINGS

    def unanswered(self, now: int) -> Unanswered:
        way, name = Way(_kind(self.request)), scheduler_output.clip(self.request.request_id)
        stage = Stage.SET_ASIDE if self.is_set_aside else Stage.IN_ENGINE
        return Unanswered(way, stage, self.first_seen, now - self.still_ns, id=name, state=self.state)


_started_kinds: set[RequestKind] = set()


def note_start(request: Any) -> None:
    """The engine's thread calls this in a step that takes up new requests, for the last of them."""
    _started_kinds.add(_kind(request))


def take_started_kinds() -> list[RequestKind]:
    return [_started_kinds.pop() for _ in range(len(_started_kinds))]


def _kind(request: Any) -> RequestKind:
    if getattr(request, "use_structured_output", False):
        return RequestKind.GRAMMAR
    return RequestKind.REMOTE_KV if getattr(request, "kv_transfer_params", None) else RequestKind.ORDINARY


class RequestScan:
    def __init__(self) -> None:
        self._tracked: dict[str, _Tracked] = {}
        self._known: frozenset[str] | None = None
        """All ids at the last look; None if there were too many."""
        self._looked_at = self._moved_at = self._preemptions = 0
        self._schedules = self._finished = 0
        self._started: tuple[str, int] | None = None
        self._ledger = Ledger()
        self._earlier: list[_Tracked] = []
        self.served_arrival = 0
        """When the scheduler was last seen to have taken up a new request."""
        self.has_queue = False
        """Some request has been there since the last look."""
        self.is_neglected = False
        """Some request has been there since the last look, and the scheduler has not run since."""
        self._has_set_aside = False
        self.has_cleared = False
        """The last request that was set aside has just left the list. The API server may list it for a while yet."""

    def look(self, scheduler: Any, now: int, schedules: int, finished: int, started: tuple[str, int] | None) -> Stalled:
        """`started` has the id and priority of the last request that the scheduler took up."""
        table = getattr(scheduler, "requests", {}).copy()  # one call, so the engine's thread cannot come between
        requests = list(itertools.islice(table.values(), _MAX_TABLE))
        known, self._known = self._known, frozenset(table) if len(table) < _MAX_TABLE else None
        # Time in which nobody asked the scheduler is not the scheduler's: a long step, or a script at other work.
        elapsed = now - self._looked_at if schedules != self._schedules and self._looked_at else 0
        has_moved = finished != self._finished or not elapsed
        newest = started if started != self._started and started and known and started[0] not in known else None
        self._looked_at, self._schedules, self._finished, self._started = now, schedules, finished, started
        self._earlier = list(self._tracked.values())
        self.has_queue = bool(table) and (known is None or not known.isdisjoint(table))
        self.is_neglected = self.has_queue and not elapsed
        if not requests or scheduler_output.is_paused(scheduler):
            self._tracked, self._moved_at, self._preemptions = {}, now, 0
            return Stalled()

        # In a queue that is merely long, no request starts before one that came earlier and is as urgent.
        newcomer = newest[1] if newest and _has_room(scheduler) else None
        earlier, self._tracked = self._tracked, {}
        for request in _worth_tracking(requests):
            new = _track(request, now)
            old = self._tracked[request.request_id] = earlier.get(request.request_id, new)
            self._preemptions += new.preemptions - old.preemptions
            if old is new:
                continue
            if new.outputs > old.outputs or new.computed > old.computed:
                has_moved, old.still_ns, old.overtakings = True, 0, 0
            elif new.state != old.state:
                old.still_ns = old.overtakings = 0
            else:
                old.still_ns += elapsed
                old.overtakings += newcomer is not None and newcomer >= getattr(request, "priority", 0)
            old.state, old.outputs, old.preemptions = new.state, new.outputs, new.preemptions
            old.computed = max(old.computed, new.computed)
        if has_moved or len(getattr(scheduler, "running", ())) > _MAX_RUNNING:
            self._moved_at, self._preemptions = now, 0
        return self._stalled(requests, is_asked=elapsed > 0)

    def unanswered(self, now: int, started_kinds: Iterable[RequestKind]) -> list[Unanswered]:
        """The outcomes as the engine sees them, after a look. A request counts as answered once it is taken up."""
        for kind in started_kinds:
            self._ledger.answer(Way(kind), now)
            self.served_arrival = now
        aborted = (old for old in self._earlier if old.still_ns and old.request.status.name == releases.ABORTED)
        for tracked in itertools.islice(aborted, _MAX_UNANSWERED):
            self._ledger.give_up(tracked.unanswered(now)._replace(given_up=now))
        self._earlier = []
        still = [tracked for tracked in self._tracked.values() if tracked.still_ns]
        still.sort(key=lambda tracked: not tracked.is_set_aside)
        found = self._ledger.unanswered((tracked.unanswered(now) for tracked in still[:_MAX_UNANSWERED]), now)
        had_set_aside, self._has_set_aside = self._has_set_aside, any(r.stage is Stage.SET_ASIDE for r in found)
        self.has_cleared = had_set_aside and not self._has_set_aside
        return found

    def _stalled(self, requests: list[Any], *, is_asked: bool) -> Stalled:
        are_all = is_asked and bool(self._tracked) and all(tracked.is_set_aside for tracked in self._tracked.values())
        if are_all and len(self._tracked) >= _MAX_WAITING:  # there may be more than are tracked
            are_all = all(request.status.name in releases.BLOCKED_STATES for request in requests)
        return Stalled(are_all, self._moved_at if self._preemptions >= _LEAST_PREEMPTIONS else 0)


def _has_room(scheduler: Any) -> bool:
    """Under pressure, a scheduler may rightly prefer requests that fit, or whose prefix is cached."""
    has_free_slot = len(getattr(scheduler, "running", ())) < getattr(scheduler, "max_num_running_reqs", 0)
    return has_free_slot and getattr(getattr(scheduler, "kv_cache_manager", None), "usage", 1) < _ROOMY_KV_USAGE


def _worth_tracking(requests: list[Any]) -> list[Any]:
    """The oldest that run, and the oldest that wait for anything but their own client."""
    states = type(requests[0].status)
    running = states.RUNNING
    waits = {state for state in states if state.name.startswith(("WAITING", "PREEMPTED"))}
    waits -= {each for each in waits if each.name in releases.CLIENTS_TURN}
    return [
        *itertools.islice((request for request in requests if request.status is running), _MAX_RUNNING),
        *itertools.islice((request for request in requests if request.status in waits), _MAX_WAITING),
    ]


def _track(request: Any, now: int) -> _Tracked:
    preemptions = getattr(request, "num_preemptions", 0)
    tokens = request.num_output_tokens, request.num_computed_tokens
    return _Tracked(request, now, request.status.name, *tokens, preemptions)
