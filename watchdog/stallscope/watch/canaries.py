"""Sends one canary at a time while a stall is suspected, and none otherwise."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple
from urllib.parse import urlsplit

from stallscope.evidence import canary
from stallscope.model.canary import Canary
from stallscope.model.snapshot import Deployment
from stallscope.rules import Assessment

_LEAST_SECONDS = 1.0


class _Sent(NamedTuple):
    stall: object
    outcome: Future[Canary]


class Canaries:
    """The loop's thread calls it. Each canary's own thread only completes a future."""

    def __init__(self, url: str, token: str | None, seconds: float) -> None:
        self._url, self._token, self._seconds = url, token, max(_LEAST_SECONDS, seconds)
        self._run: str | None = None
        self._stall: object = None
        """Stands for the stall that is suspected now. An outcome says nothing of any other."""
        self._latest: Canary | None = None
        self._sent: _Sent | None = None
        self._next_at = 0.0

    def latest(self, run: str) -> Canary | None:
        if self._sent and self._sent.outcome.done():
            self._latest = self._sent.outcome.result() if self._sent.stall is self._stall else None
            self._sent, self._next_at = None, time.monotonic() + self._seconds
        return self._latest if run == self._run else None

    def follow(self, assessments: Sequence[Assessment]) -> None:
        asked = self._at_our_address([each for each in assessments if each.context.now.is_alive])
        if asked is None or asked.canary is None:
            self._run = self._stall = self._latest = None
            return
        if asked.context.now.run != self._run:
            self._run, self._stall, self._latest, self._next_at = asked.context.now.run, object(), None, 0.0
        if self._sent is None and time.monotonic() >= self._next_at:
            self._sent = _Sent(self._stall, self._send(asked))

    def _at_our_address(self, living: Sequence[Assessment]) -> Assessment | None:
        """Another server's answer, or its silence, must not count for this one."""
        port = urlsplit(self._url).port
        by_port = [each for each in living if port in each.context.now.ports]
        candidates = by_port or living
        return candidates[0] if len(candidates) == 1 else None

    def _send(self, assessment: Assessment) -> Future[Canary]:
        deployment, outcome = assessment.context.now, Future[Canary]()
        head = assessment.findings[0]
        replicas = [each.identity.replica for each in deployment.core if each.name in head.culprits]
        replica = replicas[0] if replicas and len(assessment.replicas) > 1 else None

        def run() -> None:
            try:
                needs_a_token = assessment.canary == "request"
                found = canary.send(self._url, self._token, self._seconds, needs_a_token=needs_a_token, replica=replica)
            except Exception as error:
                found = Canary(
                    "refused", "", time.time(), 0.0, f"it failed with {type(error).__name__}; please report this"
                )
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
