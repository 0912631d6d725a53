"""An ASGI wrapper that can end any answer with an error that clients retry, and can fail vLLM's own /health."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from stallscope_probe.hooks.vllm import exchanges, releases
from stallscope_probe.hooks.vllm.exchanges import Exchange, Message
from stallscope_probe.journal.orders import Order
from stallscope_probe.recording.state import Function
from stallscope_probe.rescue import requests
from stallscope_probe.rescue.requests import Request, Requests

# The OpenAI client looks for the key `error`, and Anthropic's for the type and the event's name.
_MESSAGE = "vLLM is stuck, so stallscope ended this request. Discard any part of the answer, and send it again."
_ERROR = json.dumps(
    {"type": "error", "error": {"message": _MESSAGE, "type": "ServiceUnavailableError", "param": None, "code": 503}}
).encode()
_HEADERS = (
    (b"content-type", b"application/json"),
    (b"content-length", b"%d" % len(_ERROR)),
    (b"retry-after", b"1"),
    (b"connection", b"close"),  # so that a balancer of connections can send the retry elsewhere
)

Check = Callable[[Collection[Request]], Awaitable[None]]


class Answers:
    def __init__(self, check: Check, before_status: Callable[[], None]) -> None:
        """`check` is awaited with the requests that have just finished, before their last tokens go out.

        `before_status` is called at the last moment at which an answer can still become a 503.
        """
        self.order, self.check, self.before_status = Order(), check, before_status
        self.open: dict[Answer, None] = {}

    def around(self, app: Function) -> Function:
        async def hooked(scope: Message, receive: Function, send: Function) -> Any:
            exchange = exchanges.current()
            if exchange is None or exchange.is_canary:  # a canary must still find out whether the ranks are stuck
                return await (_refuse(send) if self._fails_health_check(scope) else app(scope, receive, send))
            if self.order.fails:
                exchange.end(None)
                return await _refuse(send, after=receive)
            answer = Answer(exchange, receive, send, self)
            self.open[answer], token = None, requests.of_this_task.set(answer.requests)
            try:
                await app(scope, answer.receive, answer.send)
            except Exception:
                if not answer.failure:
                    raise
            finally:
                del self.open[answer]
                answer.requests.end()
                with contextlib.suppress(ValueError):  # the garbage collector closes a task from another context
                    requests.of_this_task.reset(token)
            return await answer.failure if answer.failure else None

        return hooked

    def _fails_health_check(self, scope: Message) -> bool:
        """A kubelet restarts a server whose liveness probe fails, so it is not told of a stall that may yet end.

        Its readiness probe looks just the same, unless the query says which it is.
        """
        if not (self.order.drains or self.order.fails) or scope.get("method") not in ("GET", "HEAD"):
            return False
        query, agent = scope.get("query_string", b""), dict(scope["headers"]).get(b"user-agent", b"")
        may_restart = b"liveness" in query or (agent.startswith(b"kube-probe/") and b"readiness" not in query)
        return bool(scope["path"].endswith(releases.HEALTH_ROUTES)) and (self.order.fails or not may_restart)


async def _refuse(send: Function, after: Function | None = None) -> None:
    """The body is read first, since closing a connection with unread data would reset it, and lose our answer."""
    while after and (await after()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 503, "headers": _HEADERS})
    await send({"type": "http.response.body", "body": _ERROR})


class Answer:
    """One HTTP response. Its headers are held back until it has a body, so that it can be a 503 until then."""

    failure: "asyncio.Task[None] | None" = None
    has_ended = False
    _start: Message | None = None
    _has_begun = False
    _release: asyncio.Event | None = None

    def __init__(self, exchange: Exchange, receive: Function, send: Function, answers: Answers) -> None:
        self._exchange, self._receive, self._send, self._answers = exchange, receive, send, answers
        self.requests = Requests()

    async def receive(self) -> Message:
        message: Message = await self._receive()
        if self._release:
            await self._release.wait()
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            return
        if not self.failure and (finished := self.requests.take_finished()):
            await self._answers.check(finished)
        if not self._has_begun:
            self._answers.before_status()
        if not self._has_begun and self._start and not self.failure:
            self._has_begun = True
            await self._send(self._start)
        if not self.failure:
            self.has_ended = not message.get("more_body")
            await self._send(message)

    def fail(self, *, counts_as_unanswered: bool) -> None:
        """Ends it for the client. vLLM learns of that only with `release`, since its requests are the evidence."""
        self.has_ended = True
        self._exchange.fail() if counts_as_unanswered else self._exchange.end(None)
        self._release = asyncio.Event()
        self.failure = asyncio.create_task(self._send_error())

    def release(self) -> None:
        if self._release:
            self._release.set()

    async def _send_error(self) -> None:
        headers = {name.lower(): value for name, value in (self._start or {}).get("headers", ())}
        if not self._has_begun:
            await _refuse(self._send)
        elif headers.get(b"content-type", b"").startswith(b"text/event-stream") and b"content-encoding" not in headers:
            await self._send({"type": "http.response.body", "body": b"event: error\ndata: %s\n\n" % _ERROR})
        else:  # any other body is left unfinished, and uvicorn then closes its connection
            self.release()
