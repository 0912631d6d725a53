"""Sends one canary at a time while a stall is suspected, and counts its result only if it took the stuck way."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple
from urllib.parse import urlsplit

from stallscope.evidence import canary
from stallscope.model.canary import Canary, CanaryKind
from stallscope.model.snapshot import Deployment
from stallscope.rules import Assessment

_LEAST_SECONDS = 1.0
_ELSEWHERE = "it did not reach this deployment; point STALLSCOPE_CANARY_URL at this vLLM's own address"


class _Way(NamedTuple):
    """Where a canary has to go to say something of the present stall."""

    run: str
    kind: CanaryKind
    replicas: tuple[int, ...]
    """The suspected ones. It is empty if there is only one replica, or if the suspect serves them all."""


@dataclass
class _Sent:
    way: _Way | None
    """None once the stall that it was sent for has cleared."""
    before: Deployment
    outcome: Future[Canary]
    was_back: bool = False
    """It was back at the last reading, so the next reading shows all that it did."""


class Canaries:
    """The loop's thread calls it. Each canary's own thread only completes a future."""

    def __init__(self, url: str, token: str | None, seconds: float) -> None:
        self._url, self._token, self._seconds = url, token, max(_LEAST_SECONDS, seconds)
        address = urlsplit(url)
        self._port = address.port or (443 if address.scheme == "https" else 80)
        self._way: _Way | None = None
        self._latest: Canary | None = None
        self._sent: _Sent | None = None
        self._next_at = 0.0

    def latest(self, run: str) -> Canary | None:
        return self._latest if self._way and self._way.run == run else None

    def follow(self, assessments: Sequence[Assessment]) -> None:
        asked = self._at_our_address([assessment for assessment in assessments if assessment.context.now.is_alive])
        if (way := _way_of(asked) if asked else None) != self._way:
            self._way, self._latest, self._next_at = way, None, 0.0
            if self._sent:
                self._sent.way = None
        if (sent := self._sent) and sent.was_back:
            self._sent = None
            if asked and sent.way:
                self._latest = self._checked(sent.outcome.result(), sent.way, sent.before, asked.context.now)
                self._next_at = time.monotonic() + self._seconds
        elif sent:
            sent.was_back = sent.outcome.done()
        if asked and way and self._sent is None and time.monotonic() >= self._next_at:
            self._sent = _Sent(way, asked.context.now, self._send(way))

    def _at_our_address(self, living: Sequence[Assessment]) -> Assessment | None:
        """A container's port may be mapped to another, so a lone deployment is asked whatever its port."""
        candidates = [assessment for assessment in living if self._port in assessment.context.now.ports] or living
        return candidates[0] if len(candidates) == 1 else None

    def _checked(self, found: Canary, way: _Way, before: Deployment, now: Deployment) -> Canary:
        """Another server's or another replica's answer, or its silence, must not count for this one."""
        if found.result != "refused" and not self._has_arrived(before, now, is_answered=found.result == "answered"):
            return replace(found, result="refused", detail=_ELSEWHERE)
        idle = (replica for replica in way.replicas if _real_steps(now, replica) == _real_steps(before, replica))
        if found.result == "answered" and (replica := next(idle, None)) is not None:
            return replace(found, result="refused", detail=f"another replica answered in place of replica {replica}")
        return found

    def _has_arrived(self, before: Deployment, now: Deployment, *, is_answered: bool) -> bool:
        """The probe counts the canaries that come. Only where it cannot does the port have to do."""
        if _canaries(now) > _canaries(before):
            return True
        servers = [process for process in now.processes if process.outcomes and process.outcomes.engines]
        are_listening = all(not p.held_since("accept") and now.taken - p.heartbeat < _LEAST_SECONDS for p in servers)
        if servers and (is_answered or are_listening):
            return False
        return self._port in now.ports or not now.ports

    def _send(self, way: _Way) -> Future[Canary]:
        outcome = Future[Canary]()

        def run() -> None:
            try:
                for replica in way.replicas or (None,):
                    found = canary.send(self._url, self._token, self._seconds, way.kind, replica)
                    if found.result != "answered":
                        break
            except Exception as error:
                detail = f"it failed with {type(error).__name__}; please report this"
                found = Canary("refused", "", time.time(), 0.0, detail)
            outcome.set_result(found)

        threading.Thread(target=run, name="canary", daemon=True).start()
        return outcome


class CanariesByAddress:
    """Keeps one `Canaries` for each address, since the deployments of an autostarted sidecar have their own."""

    def __init__(self, address_of: Callable[[Deployment], tuple[str, str | None, float] | None]) -> None:
        """`address_of` gives the arguments of `Canaries`, or None for a deployment that wants no canary."""
        self._address_of = address_of
        self._senders: dict[tuple[str, str | None, float], Canaries] = {}

    def latest(self, run: str) -> Canary | None:
        return next(filter(None, (sender.latest(run) for sender in self._senders.values())), None)

    def follow(self, assessments: Sequence[Assessment]) -> None:
        addresses = [self._address_of(assessment.context.now) for assessment in assessments]
        self._senders = {address: self._senders.get(address) or Canaries(*address) for address in addresses if address}
        for address, sender in self._senders.items():
            sender.follow([own for own, its in zip(assessments, addresses, strict=True) if its == address])


def _way_of(assessment: Assessment) -> _Way | None:
    if (kind := assessment.canary) is None:
        return None
    deployment = assessment.context.now
    culprits = {name for finding in assessment.findings if not finding.outlived for name in finding.culprits}
    suspected = {process.identity.replica for process in deployment.core if process.name in culprits}
    if len(assessment.replicas) < 2 or not suspected:
        return _Way(deployment.run, kind, ())
    # Only a real request can be sent to one replica.
    return _Way(deployment.run, "request" if kind == "forward" else kind, tuple(sorted(suspected)))


def _canaries(deployment: Deployment) -> int:
    return sum(process.outcomes.canaries for process in deployment.processes if process.outcomes)


def _real_steps(deployment: Deployment, replica: int) -> int:
    return sum(process.real_steps for process in deployment.core if process.identity.replica == replica)
