"""Asks one other sidecar."""

import contextlib
import math
import re
import time
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from stallscope.model.snapshot import ENGINE_GROUP, Process
from stallscope.peers import protocol

if TYPE_CHECKING:
    import httpx

_READING_SECONDS = 1.5
_OPERATIONS_SECONDS = 0.7
_EVIDENCE_SECONDS = 6.0
_MAX_BYTES = 16 << 20
_DRIFT_SECONDS = 0.05
# Well under uvicorn's 5 s, so that no request goes into a connection that the peer is just closing.
_KEEP_ALIVE_SECONDS = 2.0

Answer = TypeVar("Answer", bound=BaseModel)


class PeerFailed(Exception):
    """A peer gave no valid answer. The message continues "The peer ADDRESS …", and says what to change."""


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class RemoteRun(tuple[Process, ...]):
    """One deployment's processes on a peer. A reading serves many comparisons, so what they ask of it is kept."""

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(process.identity.key for process in self)

    @cached_property
    def shared_groups(self) -> frozenset[str]:
        return shared_groups(self)


def shared_groups(processes: Iterable[Process]) -> frozenset[str]:
    """The ids of the groups by which the parts of a deployment on several nodes know each other."""
    sides = (side for process in processes for side in process.groups if side.required)
    return frozenset(side.id for side in sides if side.id and side.id != ENGINE_GROUP)


class PeerView(NamedTuple):
    sidecar: str
    seen: float
    """The peer's reading was taken no earlier than this, on our clock."""
    alarmed: bool
    runs: tuple[RemoteRun, ...]


class PeerClient:
    def __init__(self, address: Address, token: str | None) -> None:
        self.address, self.name = address, str(address)
        self.view: PeerView | None = None
        self.failure: str | None = None
        self.offset = math.inf
        """The seconds to add to the peer's times. It is measured from our requests, so the clocks need not agree."""
        self._headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {token}"} if token else {})}

    def refresh(self) -> None:
        try:
            sent = time.monotonic()
            self.view, self.failure = self.view_of(self._ask("snapshot", None, _READING_SECONDS), sent), None
        except PeerFailed as error:
            self.failure = str(error)

    def view_of(self, body: bytes, sent: float) -> PeerView:
        received = time.monotonic()
        reading = _parse(protocol.Reading, body)
        # The quickest reply gives the best bound. A slow one must not shift times that we already hold.
        latest, earliest = received - reading.taken - reading.age, sent - reading.taken - reading.age
        if latest < self.offset or earliest > self.offset + _DRIFT_SECONDS:
            self.offset = latest
        seen, slack = sent - reading.age, max(0.0, self.offset - earliest)
        runs = tuple(
            RemoteRun(protocol.as_remote(process, self.name, self.offset, slack, seen) for process in run)
            for run in reading.runs
        )
        return PeerView(reading.sidecar, seen, reading.alarmed, runs)

    def operations(self, wanted: protocol.OperationsWanted) -> protocol.Operations:
        try:
            return _parse(protocol.Operations, self._ask("operations", wanted, _OPERATIONS_SECONDS))
        except PeerFailed as error:
            self.failure = str(error)
            raise

    def evidence(self, wanted: protocol.EvidenceWanted) -> protocol.Evidence:
        return _parse(protocol.Evidence, self._ask("evidence", wanted, _EVIDENCE_SECONDS))

    def close(self) -> None:
        self._transport.close()

    @cached_property
    def _transport(self) -> "httpx.HTTPTransport":
        """The connection pool. It ignores proxy settings and loads no certificates, as sidecars speak plain HTTP."""
        import httpx  # only here, so that a sidecar without peers does not pay its memory

        return httpx.HTTPTransport(verify=False, limits=httpx.Limits(keepalive_expiry=_KEEP_ALIVE_SECONDS))

    def _ask(self, route: str, body: BaseModel | None, seconds: float) -> bytes:
        import httpx

        deadline, chunks, size = time.monotonic() + seconds, [], 0
        try:
            request = httpx.Request(
                "POST" if body else "GET",
                f"http://{self.address}/peer/{route}{'' if body else f'?version={protocol.VERSION}'}",
                headers=self._headers,
                content=body.model_dump_json() if body else None,
                extensions={"timeout": httpx.Timeout(seconds).as_dict()},
            )
            with contextlib.closing(self._transport.handle_request(request)) as response:
                for chunk in response.iter_raw():
                    chunks.append(chunk)
                    size += len(chunk)
                    if size > _MAX_BYTES or time.monotonic() > deadline:
                        raise TimeoutError
        except (TimeoutError, httpx.TimeoutException):
            raise PeerFailed(f"did not answer within {seconds:g} s; check the network and its load") from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            reason = re.sub(r"^\[Errno -?\d+\] ", "", str(error)[:100]) or type(error).__name__
            raise PeerFailed(f"cannot be reached ({reason}); check that it listens with --host 0.0.0.0") from None
        if response.status_code == 401:
            raise PeerFailed("refuses this sidecar's token; give every sidecar the same STALLSCOPE_TOKEN")
        if response.status_code != 200:
            raise PeerFailed(f"answered {response.status_code}; check that it is a sidecar")
        return b"".join(chunks)


def _parse(kind: type[Answer], body: bytes) -> Answer:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        if any(problem["loc"] == ("version",) for problem in error.errors()):
            raise PeerFailed(
                "uses another protocol version; run the same release of stallscope on every node"
            ) from None
        raise PeerFailed("sent something that is not valid; check that it is a sidecar of this release") from None
