"""The API server's outer edge: an ASGI wrapper around vLLM's whole app, which notes what becomes of each request.

This is the only part of the count that runs for each request, and it only stores times. It passes every message on
unchanged. The helper thread draws the conclusions, in `outcomes.py`.
"""

import contextvars
from collections import deque
from collections.abc import Awaitable
from time import monotonic_ns
from typing import Any

from stallscope_probe.hooks.vllm import releases
from stallscope_probe.journal.layout import CANARY_QUERY
from stallscope_probe.recording import ledger
from stallscope_probe.recording.ledger import Way
from stallscope_probe.recording.state import REQUESTS, Function

Message = dict[str, Any]

MAX_BODY_BYTES = 512 << 10
"""A larger request is of a kind of its own, so its body need not be kept."""
_MAX_ENDED = 64
_CANARY_QUERY = CANARY_QUERY.encode()

_current: contextvars.ContextVar["Exchange | None"] = contextvars.ContextVar("stallscope", default=None)


def current() -> "Exchange | None":
    """The inference request that the running task works on."""
    return _current.get()


class Edge:
    """The event loop writes these, and the helper thread reads them."""

    def __init__(self) -> None:
        self.open: dict[Exchange, None] = {}
        self.answered: deque[Exchange] = deque(maxlen=_MAX_ENDED)
        self.given_up: deque[Exchange] = deque(maxlen=_MAX_ENDED)
        """Their clients left, or they ended in a server error."""
        self.handed_over: deque[int] = deque(maxlen=_MAX_ENDED)
        """The arrival times of the latest requests that went to an engine."""
        self.unclaimed_at = 0
        """When a request last went to an engine from a task that no exchange started."""

    def around(self, app: Function) -> Function:
        async def hooked(scope: Message, receive: Function, send: Function) -> Any:
            if (recorder := REQUESTS.recorder) is None:
                return await app(scope, receive, send)
            if is_canary := scope.get("query_string", b"").endswith(_CANARY_QUERY):
                ledger.count_canary(recorder)
            if scope.get("method") != "POST" or not scope.get("path", "").endswith(releases.INFERENCE_ROUTES):
                return await app(scope, receive, send)
            exchange = Exchange(self, scope["path"], receive, send, is_canary)
            token = _current.set(exchange)
            try:
                return await app(scope, exchange.receive, exchange.send)
            finally:
                exchange.end(self.given_up)
                try:  # noqa: SIM105
                    _current.reset(token)
                except ValueError:  # the garbage collector closes an unfinished task from another context
                    pass

        return hooked

    def hand_over(self, processor: Any, request_id: str) -> None:
        exchange = _current.get()
        if exchange is None:
            self.unclaimed_at = monotonic_ns()
            return
        exchange.processor, exchange.moved = processor, monotonic_ns()
        exchange.request_ids.append(request_id)
        self.handed_over.append(exchange.arrived)


class Exchange:
    """One HTTP request and its response."""

    # The helper thread sets these.
    way: Way | None = None
    progress: object = None
    untaken: object = None
    token_at = 0

    processor: Any = None
    ended = size = status = 0
    has_body = _is_uploading = False
    _sending: object = None

    def __init__(self, edge: Edge, path: str, receive: Function, send: Function, is_canary: bool) -> None:
        self._edge, self._receive, self._send = edge, receive, send
        self.path, self.is_canary = path, is_canary
        self.arrived = self.moved = monotonic_ns()
        self.body: list[bytes] = []
        """Only to tell its kind, if it has to wait. Nothing of it is recorded."""
        self.request_ids: list[str] = []
        edge.open[self] = None

    async def receive(self) -> Message:
        self._is_uploading = is_upload = not self.has_body
        message: Message = await self._receive()
        try:
            if message["type"] == "http.disconnect":
                self.end(self._edge.given_up if self.has_body else None)
            elif is_upload:
                self.size += len(chunk := message.get("body", b""))
                if self.size <= MAX_BODY_BYTES:
                    self.body.append(chunk)
                self.arrived = self.moved = monotonic_ns()
                self.has_body, self._is_uploading = not message.get("more_body"), False
        except Exception as error:
            REQUESTS.fail(error)
        return message

    def send(self, message: Message) -> Any:
        """A stream calls this for each token, so a chunk is passed on without a coroutine of ours around it."""
        self._sending = sending = self._send(message)
        return sending if message.get("more_body") else self._send_first_or_last(sending, message)

    async def _send_first_or_last(self, sending: Awaitable[None], message: Message) -> None:
        await sending
        try:
            if not self.status:
                self.status = message.get("status", 0)
            elif self.status < 300:
                self.end(self._edge.answered)
            else:
                self.end(self._edge.given_up if self.status >= 500 else None)
        except Exception as error:
            REQUESTS.fail(error)

    @property
    def awaits_client(self) -> bool:
        """It waits for more of the body, or for room to send: the server makes `send` wait for nothing else."""
        return self._is_uploading or getattr(self._sending, "cr_await", None) is not None

    def fail(self) -> None:
        """Counts it as unanswered, for a stream that is about to end with an error event under status 200."""
        self.end(self._edge.given_up)

    def end(self, outcome: "deque[Exchange] | None") -> None:
        if not self.ended:
            self.ended = monotonic_ns()
            del self._edge.open[self]
            if outcome is not None and not self._is_uploading:
                outcome.append(self)
