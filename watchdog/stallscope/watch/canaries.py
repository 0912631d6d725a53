"""Sends one canary at a time while a stall is suspected, and counts its result only if it took the stuck way."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple
from urllib.parse import urlsplit

from stallscope.background import in_background
from stallscope.model.canary import Canary, CanaryKind
from stallscope.model.snapshot import Deployment
from stallscope.rules import Assessment
from stallscope.settings import SettingsOf
from stallscope_probe.journal.layout import CANARY_QUERY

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
            failed = Canary("refused", "", time.time(), 0.0, "it failed inside the sidecar, whose log has the error")
            self._sent = _Sent(
                way, asked.context.now, in_background("canary", lambda: self._send(way), on_error=failed)
            )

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

    def _send(self, way: _Way) -> Canary:
        for replica in way.replicas or (None,):
            found = send(self._url, self._token, self._seconds, way.kind, replica)
            if found.result != "answered":
                break
        return found


class CanariesByAddress:
    """Keeps one `Canaries` for each address, since the deployments of an autostarted sidecar have their own."""

    def __init__(self, settings_of: SettingsOf) -> None:
        self._settings_of = settings_of
        self._senders: dict[tuple[str, str | None, float], Canaries] = {}

    def latest(self, run: str) -> Canary | None:
        return next(filter(None, (sender.latest(run) for sender in self._senders.values())), None)

    def follow(self, assessments: Sequence[Assessment]) -> None:
        chosen = (self._settings_of(assessment.context.now) for assessment in assessments)
        addresses = [(s.canary_url, s.canary_token, s.stall_seconds) if s.canary_url else None for s in chosen]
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


if TYPE_CHECKING:
    import httpx

_HEALTH, _COMPLETION, _CHAT = "/health_generate", "/v1/completions", "/v1/chat/completions"
_NOT_SERVING = ("probe_timeout", "probe_failed", "engine_dead")
_GRACE_SECONDS = 1.0

Result = tuple[Literal["answered", "unanswered", "refused"], str]


def send(
    url: str, token: str | None, seconds: float, kind: CanaryKind = "forward", replica: int | None = None
) -> Canary:
    """Where vLLM has no /health_generate, a completion takes the place of a forward pass."""
    import httpx  # only here, so that a sidecar without a canary does not pay its memory

    sent, began = time.time(), time.monotonic()
    route = {"forward": _HEALTH, "chat": _CHAT, "chat stream": _CHAT}.get(kind, _COMPLETION)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    # Connecting times out first, since a server that cannot be reached is no evidence of a stall.
    timeout = httpx.Timeout(None, connect=seconds + _GRACE_SECONDS / 2)
    client = httpx.AsyncClient(base_url=url, headers=headers, timeout=timeout, trust_env=False)

    async def ask() -> httpx.Response:
        nonlocal route
        async with client:
            if route == _HEALTH:
                response = await client.get(f"{_HEALTH}?timeout_s={seconds}&{CANARY_QUERY}")
                if response.status_code != 404:
                    return response
                route = _COMPLETION
            return await _complete(client, route, replica, streams=kind in ("stream", "chat stream"))

    try:
        # httpx's own timeouts start again with each byte, so they would never end an answer that drips in.
        result = _result_of(asyncio.run(asyncio.wait_for(ask(), seconds + _GRACE_SECONDS)))
    except asyncio.TimeoutError:
        result = "unanswered", "no answer came"
    except httpx.HTTPError as error:
        result = "refused", f"vLLM cannot be reached ({type(error).__name__}); check STALLSCOPE_CANARY_URL"
    return Canary(result[0], route, sent, time.monotonic() - began, result[1])


def obstacle(url: str, token: str | None) -> str | None:
    """Why vLLM would not take a canary, if it would not. It only asks for the list of models, which runs no model."""
    import httpx

    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        response = httpx.get(f"{url}/v1/models", headers=headers, timeout=5, trust_env=False)
    except httpx.HTTPError as error:
        return f"vLLM cannot be reached ({type(error).__name__}); check STALLSCOPE_CANARY_URL"
    if response.status_code in (401, 403):
        return _result_of(response)[1]
    is_vllm = response.is_success and _json(response).get("data")
    return None if is_vllm else f"no model is listed there ({response.status_code}); check STALLSCOPE_CANARY_URL"


async def _complete(client: "httpx.AsyncClient", route: str, replica: int | None, *, streams: bool) -> "httpx.Response":
    models = await client.get(f"/v1/models?{CANARY_QUERY}")
    if not models.is_success:
        return models
    listed = _json(models).get("data")
    model = listed[0].get("id") if isinstance(listed, list) and listed and isinstance(listed[0], dict) else None
    headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}

    async def post(**prompt: object) -> "httpx.Response":
        body = {"model": model, "max_tokens": 1, "stream": streams, **prompt}
        return await client.post(f"{route}?{CANARY_QUERY}", json=body, headers=headers)

    if route == _CHAT:
        return await post(messages=[{"role": "user", "content": "Hi"}])
    # Text passes through the tokenizer, as the clients' prompts do. A server without one takes only token ids.
    response = await post(prompt="Hi")
    return await post(prompt=[1]) if response.status_code in (400, 500) else response


def _result_of(response: "httpx.Response") -> Result:
    if response.is_success:
        return "answered", ""
    if response.status_code == 503 and (reason := _json(response).get("reason")) in _NOT_SERVING:
        return "unanswered", f"vLLM says {reason}"
    advice = "; check STALLSCOPE_CANARY_TOKEN" if response.status_code in (401, 403) else ""
    return "refused", f"vLLM answered {response.status_code}{advice}"


def _json(response: "httpx.Response") -> dict[str, object]:
    try:
        body = response.json()
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}
