"""Keeps the requests that get no answer, and writes them to the journal.

A request stays here after its client has given up, since clients with short timeouts would otherwise hide an outage.
The ledger only remembers; whether a wait is too long is for the sidecar's rules to say.
"""

from collections.abc import Iterable
from typing import NamedTuple

from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import RequestKind, Stage
from stallscope_probe.recording.recorder import Recorder

SECOND = 1_000_000_000
LEAST_WAIT_NS = SECOND // 4
"""A client that gives up sooner than this says nothing about the server."""
MEMORY_NS = 60 * SECOND
"""How long after the last sign of trouble the requests that were given up are forgotten."""

_MAX_PER_WAY = 12
_MAX_LISTED = 64
_KEPT_AT_EACH_END = 3


class Way(NamedTuple):
    """Requests that agree in these pass through much the same code, so an answer to one speaks for the others."""

    kind: RequestKind
    route: str = ""
    streams: bool = False


class Unanswered(NamedTuple):
    way: Way
    stage: Stage
    arrived: int
    since: int
    """When it last made progress."""
    given_up: int = 0
    is_overtaken: bool = False
    """A later request of the same way was answered while it waited, so another such answer would prove nothing."""
    id: str = ""
    state: str = ""


class Ledger:
    def __init__(self) -> None:
        self._given_up: dict[Way, list[Unanswered]] = {}
        self._answered: dict[Way, int] = {}
        """When the latest request arrived that was answered."""
        self._troubled_at: dict[Way, int] = {}

    @property
    def remembers_any(self) -> bool:
        return bool(self._given_up)

    def answer(self, way: Way, arrived: int) -> None:
        self._answered[way] = max(arrived, self._answered.get(way, 0))
        earlier = self._given_up.pop(way, ())
        if left := [request for request in earlier if request.is_overtaken or request.arrived > arrived]:
            self._given_up[way] = left

    def give_up(self, request: Unanswered) -> None:
        if request.given_up - request.since >= LEAST_WAIT_NS:
            # One that arrived at the same time and slipped through before the trouble began has not overtaken it.
            is_overtaken = self._answered.get(request.way, 0) > request.since + SECOND
            earlier = self._given_up.get(request.way, [])
            self._given_up[request.way] = _thinned([*earlier, request._replace(is_overtaken=is_overtaken)])
            if not is_overtaken:
                self._troubled_at[request.way] = request.given_up

    def unanswered(self, waiting: Iterable[Unanswered], now: int, *, is_blocked: bool = False) -> list[Unanswered]:
        """A sample of those that still wait and of those that were given up, in the order of their arrival.

        `is_blocked` says that what they waited for is still stuck, so that none is forgotten.
        """
        ways: dict[Way, list[Unanswered]] = {}
        for request in waiting:
            ways.setdefault(request.way, []).append(request)
            self._troubled_at[request.way] = now
        for way, requests in list(self._given_up.items()):
            goes_on = is_blocked or now - self._troubled_at.get(way, -MEMORY_NS) < MEMORY_NS
            requests[:] = [r for r in requests if now - r.given_up < MEMORY_NS or (goes_on and not r.is_overtaken)]
            if not requests:
                del self._given_up[way]
        samples = [*map(_thinned, ways.values()), *self._given_up.values()]
        return _thinned([request for sample in samples for request in sample], _MAX_LISTED)


def _thinned(requests: list[Unanswered], limit: int = _MAX_PER_WAY) -> list[Unanswered]:
    """Keeps the first few and the last few to arrive, and spreads the rest evenly over the time between."""
    kept = sorted(requests, key=lambda request: request.arrived)
    while len(kept) > limit:
        inner = range(_KEPT_AT_EACH_END, len(kept) - _KEPT_AT_EACH_END)
        del kept[min(inner, key=lambda index: kept[index + 1].arrived - kept[index - 1].arrived)]
    return kept


def publish(recorder: Recorder, requests: list[Unanswered], **more: object) -> None:
    if requests:
        listed = [
            {
                **request.way._asdict(),
                "stage": request.stage,
                "arrived": request.arrived / SECOND,
                "since": request.since / SECOND,
                "given_up": request.given_up / SECOND or None,
                "is_overtaken": request.is_overtaken,
                "id": request.id,
                "state": request.state,
            }
            for request in requests
        ]
        recorder.journal.set_note("outcomes", {"unanswered": listed, **more})
    recorder.words[layout.OUTCOMES] = layout.SOME_UNANSWERED if requests else layout.NONE_UNANSWERED


def set_served(recorder: Recorder, answered_arrival: int, moving_arrival: int) -> None:
    recorder.words[layout.ANSWERED_ARRIVAL] = answered_arrival
    recorder.words[layout.MOVING_ARRIVAL] = moving_arrival


def set_engines(recorder: Recorder, count: int) -> None:
    recorder.words[layout.ENGINES] = count


def count_canary(recorder: Recorder) -> None:
    """The event loop calls this, so that the count is there before the canary's answer is."""
    recorder.words[layout.CANARIES] += 1


def set_excuses(recorder: Recorder, now: int, *, queue_moves: bool, is_held: bool) -> None:
    """On an engine: the two reasons for which a request may rightly get no token."""
    if queue_moves:
        recorder.words[layout.QUEUE_MOVED_AT] = now
    if is_held:
        recorder.words[layout.ENGINE_HELD_AT] = now
