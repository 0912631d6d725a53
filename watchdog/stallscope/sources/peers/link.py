"""One other sidecar."""

import contextlib
import http.client
import json
import math
import time
from typing import NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from stallscope.model.snapshot import Process
from stallscope.sources.peers import wire

_READING_SECONDS = 1.5
_OPERATIONS_SECONDS = 0.7
_EVIDENCE_SECONDS = 6.0
_MAX_BYTES = 16 << 20
_DRIFT_SECONDS = 0.05

Answer = TypeVar("Answer", bound=BaseModel)


class PeerFailed(Exception):
    """The message follows the peer's address, and says what to change."""


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class View(NamedTuple):
    sidecar: str
    seen: float
    """The peer's reading was taken no earlier than this, on our clock."""
    alarmed: bool
    runs: tuple[tuple[Process, ...], ...]


class Link:
    def __init__(self, address: Address, token: str | None) -> None:
        self.address, self.name = address, str(address)
        self.view: View | None = None
        self.failure: str | None = None
        self.offset = math.inf
        """Add it to the peer's times. It comes from our own timing of replies, so the clocks need not agree."""
        self._headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {token}"} if token else {})}

    def refresh(self) -> None:
        try:
            sent = time.monotonic()
            self.view, self.failure = self.view_of(self._ask("snapshot", None, _READING_SECONDS), sent), None
        except PeerFailed as error:
            self.failure = str(error)

    def view_of(self, body: bytes, sent: float) -> View:
        received = time.monotonic()
        reading = _parse(wire.Reading, body)
        # The quickest reply gives the best bound. A slow one must not shift times that we already hold.
        latest, earliest = received - reading.taken - reading.age, sent - reading.taken - reading.age
        if latest < self.offset or earliest > self.offset + _DRIFT_SECONDS:
            self.offset = latest
        seen, slack = sent - reading.age, max(0.0, self.offset - earliest)
        runs = tuple(
            tuple(wire.as_remote(each, self.name, self.offset, slack, seen) for each in run) for run in reading.runs
        )
        return View(reading.sidecar, seen, reading.alarmed, runs)

    def operations(self, wanted: wire.OperationsWanted) -> wire.Operations:
        try:
            return _parse(wire.Operations, self._ask("operations", wanted, _OPERATIONS_SECONDS))
        except PeerFailed as error:
            self.failure = str(error)
            raise

    def evidence(self, wanted: wire.EvidenceWanted) -> wire.Evidence:
        return _parse(wire.Evidence, self._ask("evidence", wanted, _EVIDENCE_SECONDS))

    def _ask(self, route: str, body: BaseModel | None, seconds: float) -> bytes:
        deadline, chunks, size = time.monotonic() + seconds, [], 0
        try:
            with contextlib.closing(http.client.HTTPConnection(*self.address, timeout=seconds)) as connection:
                content = None if body is None else body.model_dump_json().encode()
                connection.request("POST" if content else "GET", f"/peer/{route}", content, self._headers)
                response = connection.getresponse()
                while chunk := response.read1(1 << 18):
                    chunks.append(chunk)
                    size += len(chunk)
                    if size > _MAX_BYTES or time.monotonic() > deadline:
                        raise TimeoutError
        except TimeoutError:
            raise PeerFailed(f"did not answer within {seconds:g} s; check the network and its load") from None
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or type(error).__name__
            raise PeerFailed(f"cannot be reached ({reason}); check that it listens with --host 0.0.0.0") from None
        if response.status == 401:
            raise PeerFailed("refuses our token; give every sidecar the same STALLSCOPE_TOKEN")
        if response.status != 200:
            raise PeerFailed(f"answered {response.status}; check that it is a sidecar of the same version")
        return b"".join(chunks)


def _parse(kind: type[Answer], body: bytes) -> Answer:
    other_version = PeerFailed("speaks another format; give every sidecar the same version")
    try:
        answer = kind.model_validate_json(body)
    except ValidationError:
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            if json.loads(body)["format"] != wire.FORMAT:
                raise other_version from None
        raise PeerFailed("sent something that is not valid; check that it is a sidecar") from None
    if getattr(answer, "format", wire.FORMAT) != wire.FORMAT:
        raise other_version
    return answer
