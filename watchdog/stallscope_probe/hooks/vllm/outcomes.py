"""Counts outcomes in an API server: which requests make progress, and which get no answer.

The helper thread looks at the exchanges that `exchanges.py` notes. It finds their tokens in vLLM's own table of
requests, so no hook runs for a token.
"""

import re
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from stallscope_probe.hooks.vllm import hand_overs, identity, releases
from stallscope_probe.hooks.vllm.exchanges import MAX_BODY_BYTES, Edge, Exchange
from stallscope_probe.journal.layout import HandOver, RequestKind, Stage
from stallscope_probe.recording import ledger
from stallscope_probe.recording.ledger import LEAST_WAIT_NS, SECOND, Ledger, Unanswered, Way
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import REQUESTS
from stallscope_probe.wrapping import argument, before, wrap

# These bound the time of one look, whatever the load.
_MAX_SEARCHED_BODIES = 8
_MAX_FOLLOWED_REQUESTS = 256
_MAX_LISTED_AT_EACH_END = 16

_MOVING_NS = 3 * SECOND

# A quotation mark inside a JSON string has a backslash before it, so no prompt can look like one of these keys.
_KEYS = re.compile(
    rb'"(?:(stream)"\s*:\s*true|(%s)"\s*:\s*(?!"auto"|"none")[\[{"t]|type"\s*:\s*"(%s)")'
    % tuple("|".join(names).encode() for names in (releases.KINDS_BY_KEY, releases.KINDS_BY_TYPE))
)

_WHOLE_ANSWER = object()
"""In place of an output that a task has yet to take, once the engine has finished."""

_Item = TypeVar("_Item")


class _Process:
    sees_hand_overs = False
    count: "OutcomeCount | None" = None


def watch_output_processor(module: Any) -> None:
    _Process.sees_hand_overs = wrap(module.OutputProcessor, "add_request", before(REQUESTS, _hand_over))


def watch_http_server(module: Any) -> None:
    wrap(module.Server, "startup", before(REQUESTS, _serve), purpose="outcomes")


def of(recorder: Recorder) -> "OutcomeCount | None":
    """None unless this process is an API server."""
    return count if (count := _Process.count) and count.recorder is recorder else None


def can_count() -> bool:
    """Without the hand-over to the engine, every long answer would look like a request that never got there."""
    return bool(REQUESTS.recorder and _Process.sees_hand_overs and hand_overs.engine_count())


def _serve(recorder: Recorder, server: Any, *args: Any, **kwargs: Any) -> None:
    if can_count():
        ledger.set_engines(recorder, hand_overs.engine_count())
        loop = sys.modules["asyncio"].get_running_loop()
        _Process.count = count = of(recorder) or OutcomeCount(recorder, loop, server.config.app)
        server.config.loaded_app = count.edge.around(server.config.loaded_app)


def _hand_over(recorder: Recorder, processor: Any, *args: Any, **kwargs: Any) -> None:
    if count := _Process.count:
        count.edge.hand_over(processor, argument(args, kwargs, 0, "request").request_id)


class OutcomeCount:
    def __init__(self, recorder: Recorder, loop: Any, app: object) -> None:
        self.recorder, self.loop, self._app, self.edge = recorder, loop, app, Edge()
        self.pools = PoolWatch()
        self.has_suspects = False
        """Some request waits, and not just in a queue that moves. The stacks are worth noting then."""
        self._ledger = Ledger()
        self._looked_at = self._resumed_at = self._answered_arrival = 0
        self._had_unanswered = False

    def look(self, now: int) -> None:
        self._excuse_known_stall(now)
        answered, given_up = list(_taken(self.edge.answered)), list[Exchange]()
        for exchange in _taken(self.edge.given_up):  # a client that leaves in the midst of its tokens was being served
            (answered if exchange.ended - exchange.token_at < SECOND else given_up).append(exchange)
        exchanges = self.edge.open.copy()  # one call, so the event loop cannot come between
        stages, moving = self._follow(exchanges, now)
        self._excuse_queues(stages, [exchange.arrived for exchange in (*answered, *moving)], now)
        self._settle(answered, given_up)
        waiting = self._waiting(stages, now)
        unanswered = self._ledger.unanswered(waiting, now, is_blocked=self.pools.blocked is not None)
        self._had_unanswered, self.has_suspects = bool(unanswered), bool(waiting)
        self.pools.look(now, is_wanted=bool(unanswered))
        ledger.publish(self.recorder, unanswered, blocked_pool=self.pools.blocked)
        served = (exchange.arrived for exchange in answered if not exchange.is_canary)
        self._answered_arrival = max([self._answered_arrival, *served])
        ledger.set_served(self.recorder, self._answered_arrival, self._moving_arrival(exchanges, now))

    def _excuse_known_stall(self, now: int) -> None:
        """A frozen process and a blocked event loop are findings of their own, and a pause is no fault."""
        watched = (self.recorder.hand_overs.get(hand_over) for hand_over in (HandOver.ACCEPT, HandOver.DELIVER))
        is_held = any(hand_over and 0 < hand_over.held_since < now - SECOND for hand_over in watched)
        is_paused = identity.first_of(self._app, (releases.PAUSED_IN_APP,)) is True
        if is_held or is_paused or now - self._looked_at > 2 * SECOND:
            self._resumed_at = now
        self._looked_at = now

    def _follow(self, exchanges: dict[Exchange, None], now: int) -> tuple[dict[Exchange, Stage], list[Exchange]]:
        """The stage of each exchange that may be waiting, and those that have had tokens since the last look."""
        stages, moving, budget = {}, [], _MAX_FOLLOWED_REQUESTS
        for exchange in exchanges:
            if exchange.awaits_client:
                exchange.moved = now
                if exchange.status:  # it is being served, at its client's pace
                    exchange.token_at = now
            elif not exchange.request_ids:
                stages[exchange] = self._stage(exchange)
            elif budget > 0 and now - exchange.arrived >= LEAST_WAIT_NS:
                budget -= len(exchange.request_ids)
                if _has_advanced(exchange):
                    exchange.moved = exchange.token_at = now
                    moving.append(exchange)
                else:
                    stages[exchange] = self._stage(exchange)
        return stages, moving

    def _moving_arrival(self, exchanges: dict[Exchange, None], now: int) -> int:
        """A slow model does not give a token between any two looks."""
        moving = (exchange for exchange in reversed(exchanges) if now - exchange.token_at < _MOVING_NS)
        return next((exchange.arrived for exchange in moving if not exchange.is_canary), 0)

    def _stage(self, exchange: Exchange) -> Stage:
        if not exchange.request_ids:  # an app may call the engine from a task of its own
            return Stage.IN_ENGINE if exchange.arrived < self.edge.unclaimed_at else Stage.PREPARING
        return Stage.ANSWERING if exchange.untaken is not None else Stage.IN_ENGINE

    def _excuse_queues(self, stages: dict[Exchange, Stage], served: list[int], now: int) -> None:
        """A request is only queueing for as long as one that arrived before it gets further in the same stage."""
        first = {
            Stage.PREPARING: min(_taken(self.edge.handed_over), default=now),
            Stage.IN_ENGINE: min(served, default=now),
            Stage.ANSWERING: now,
        }
        for exchange, stage in stages.items():
            if first[stage] < exchange.arrived:
                exchange.moved = now

    def _settle(self, answered: list[Exchange], given_up: list[Exchange]) -> None:
        if self._had_unanswered:
            for exchange in answered[-_MAX_SEARCHED_BODIES:]:
                self._ledger.answer(_way(exchange), exchange.arrived)
        waited = [exchange for exchange in given_up if exchange.ended - self._since(exchange) >= LEAST_WAIT_NS]
        for exchange in waited[:_MAX_SEARCHED_BODIES]:
            self._ledger.give_up(self._unanswered(exchange, self._stage(exchange)))

    def _waiting(self, stages: dict[Exchange, Stage], now: int) -> list[Unanswered]:
        """Where clients are known to give up, a wait is worth listing long before it lasts a second."""
        least = LEAST_WAIT_NS if self._ledger.remembers_any else SECOND
        still = [exchange for exchange in stages if now - self._since(exchange) >= least and not exchange.ended]
        del still[_MAX_LISTED_AT_EACH_END:-_MAX_LISTED_AT_EACH_END]
        unread = [exchange for exchange in still if exchange.way is None and exchange.body][_MAX_SEARCHED_BODIES:]
        return [self._unanswered(exchange, stages[exchange]) for exchange in still if exchange not in unread]

    def _since(self, exchange: Exchange) -> int:
        return max(exchange.moved, self._resumed_at)

    def _unanswered(self, exchange: Exchange, stage: Stage) -> Unanswered:
        return Unanswered(_way(exchange), stage, exchange.arrived, self._since(exchange), exchange.ended)


# A smaller pool may be meant to run one job for ever. If it is stuck, the requests that follow show in its queue.
_LEAST_FULL_POOL = 3


class _Job(NamedTuple):
    frame: FrameType
    since: int


class PoolWatch:
    """Finds a job that is stuck in a thread pool, such as the one in which vLLM tokenizes.

    The job outlasts the requests that wait for it. So it shows that a drained server is still stuck.
    """

    def __init__(self) -> None:
        self._jobs: dict[Any, _Job] = {}
        self.busy_thread: int | None = None
        """The one that has been at the same job the longest."""
        self.blocked: dict[str, object] | None = None
        """Set while a pool has no thread for another job, and all its threads stay at the jobs that they have."""

    def look(self, now: int, *, is_wanted: bool) -> None:
        earlier, self._jobs, self.busy_thread, self.blocked = self._jobs, {}, None, None
        module = sys.modules.get("concurrent.futures.thread")
        if not is_wanted or module is None:
            return
        try:
            queues = dict(getattr(module, "_threads_queues", {}))
        except RuntimeError:  # a pool has just started a thread
            self._jobs = earlier
            return
        frames = sys._current_frames()
        for thread in queues:
            stack = traceback.walk_stack(frames[thread.ident]) if thread.ident in frames else ()
            if job := next((frame for frame, _ in stack if frame.f_code is module._WorkItem.run.__code__), None):
                self._jobs[thread] = known if (known := earlier.get(thread)) and known.frame is job else _Job(job, now)
        lasting = [thread for thread, job in self._jobs.items() if now - job.since >= SECOND]
        lasting.sort(key=lambda thread: self._jobs[thread].since)
        self.busy_thread = lasting[0].ident if lasting else None
        for thread in lasting:
            pool = [other for other, queue in queues.items() if queue is queues[thread]]
            is_exhausted = queues[thread].qsize() > 0 or len(pool) >= max(_LEAST_FULL_POOL, _max_threads(thread))
            if is_exhausted and all(other in lasting for other in pool):
                self.blocked = {"thread": thread.name[:80], "since": max(self._jobs[t].since for t in pool) / SECOND}
                return


def _max_threads(thread: Any) -> int:
    """A pool's thread has a weak reference to its executor as its first argument."""
    owner = next(iter(getattr(thread, "_args", ())), None)
    return getattr(owner() if isinstance(owner, weakref.ref) else None, "_max_workers", sys.maxsize)


def _has_advanced(exchange: Exchange) -> bool:
    """Whether it has had tokens since the last look, and its task has taken those that it had then."""
    table = exchange.processor.request_states
    states = [state for request_id in exchange.request_ids if (state := table.get(request_id)) is not None]
    tokens = sum(len(state.detokenizer.token_ids) for state in states if not state.is_prefilling and state.detokenizer)
    progress, earlier = (len(exchange.request_ids) - len(states), tokens), exchange.progress or (0, 0)
    untaken = getattr(states[0].queue, "output", None) if states else _WHOLE_ANSWER
    is_left_lying = untaken is not None and untaken is exchange.untaken
    exchange.progress, exchange.untaken = progress, untaken
    return progress != earlier and not is_left_lying


def _way(exchange: Exchange) -> Way:
    """Its route comes from our own table and its kind from the names of its keys, so neither holds a client's text."""
    if exchange.way:
        return exchange.way
    route = next(route for route in releases.INFERENCE_ROUTES if exchange.path.endswith(route))
    kinds, streams = {releases.KINDS_BY_ROUTE.get(route, RequestKind.ORDINARY)}, False
    if exchange.size > MAX_BODY_BYTES:
        kinds.add(RequestKind.LARGE)
    for stream, key, value in _KEYS.findall(b"".join(exchange.body)):
        streams |= bool(stream)
        if not stream:
            kinds.add(releases.KINDS_BY_KEY[key.decode()] if key else releases.KINDS_BY_TYPE[value.decode()])
    way = Way(next(kind for kind in RequestKind if kind in kinds), route, streams)
    if exchange.has_body:
        exchange.way, exchange.body = way, []
    return way


def _taken(queue: deque[_Item]) -> Iterator[_Item]:
    for _ in range(len(queue)):
        yield queue.popleft()
