"""Sends a drill's traffic to a server's OpenAI routes."""

import asyncio
import contextlib
import json
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import httpx

from stallscope.drill.traffic import Request, Sent, Wave
from stallscope.model.errors import InputError

_TIMEOUT_SECONDS = 10.0
_MAX_MESSAGE = 200
_REPLICA_HEADER = "X-data-parallel-rank"
_NO_CHOICE_OF_REPLICA = f"vLLM refused the header {_REPLICA_HEADER}, so it chose the replica itself"
_FINISHED = re.compile(r"^vllm:request_success_total\{.*\} ([\d.e+]+)$", re.MULTILINE)
_FIRST_WITH_STRUCTURED_OUTPUTS = (0, 11)


class _Refused(Exception):
    pass


class Server:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.progress_at = time.monotonic()
        try:
            address = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL:
            raise InputError("the URL is not valid. Give vLLM's address, such as http://127.0.0.1:8000.") from None
        # People paste the address that their OpenAI client has.
        address = address.copy_with(path=address.path.rstrip("/").removesuffix("/v1"), query=None, fragment=None)
        self.port, self.url = address.port, str(address.copy_with(userinfo=b""))
        api_key = (api_key or "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise InputError("the API key has characters that a header cannot hold. Check --api-key.")
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._options: dict[str, Any] = {"base_url": address, "headers": headers, "trust_env": False}
        self._options["verify"] = httpx.create_ssl_context()  # made once, since that takes longer than a step
        self._model = self._served_model()
        self._release = self._served_release()
        self._sent = 0
        self._finished_before: float | None = None

    def max_model_len(self) -> int | None:
        limit = self._model.get("max_model_len")
        return limit if isinstance(limit, int) else None

    def send(self, wave: Wave, cancelled: threading.Event) -> Sent:
        self.progress_at = time.monotonic()
        return asyncio.run(self._send_wave(wave, cancelled))

    def failure(self) -> str | None:
        try:
            status = self._get("/health").status_code
        except httpx.HTTPError as error:
            return f"vLLM can no longer be reached ({type(error).__name__})"
        return f"vLLM's /health answers {status}" if status >= 500 else None

    def has_other_requests(self) -> bool:
        """By vLLM's metrics, where it has any."""
        try:
            finished = sum(map(float, _FINISHED.findall(self._get("/metrics").text)))
        except (httpx.HTTPError, ValueError):
            return False
        if self._finished_before is None:
            self._finished_before = finished
        return finished - self._finished_before > self._sent

    def largest(self, value: int) -> int:
        return value

    def _get(self, route: str) -> httpx.Response:
        with httpx.Client(**self._options, timeout=_TIMEOUT_SECONDS) as client:
            return client.get(route)

    def _served_model(self) -> dict[str, Any]:
        try:
            response = self._get("/v1/models")
        except httpx.HTTPError as error:
            problem = f"cannot reach {self.url} ({type(error).__name__})"
            raise InputError(f"{problem}. Give the address of a vLLM server that has finished starting.") from None
        if response.status_code in (401, 403):
            raise InputError(f"{self.url} wants an API key. Set VLLM_API_KEY to the server's, or give --api-key.")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            model = dict(response.json()["data"][0])
            if "id" in model:
                return model
        raise InputError(f"{self.url} lists no model at /v1/models. Give vLLM's address, and not the sidecar's.")

    def _served_release(self) -> tuple[int, ...]:
        """Empty if it is not known."""
        with contextlib.suppress(httpx.HTTPError):
            if found := re.search(r'"(\d{1,4})\.([1-9]\d{0,3})\.', self._get("/version").text):
                return int(found[1]), int(found[2])
        return ()

    async def _send_wave(self, wave: Wave, cancelled: threading.Event) -> Sent:
        due = defaultdict[int, asyncio.Event](asyncio.Event, {request.delay: asyncio.Event() for request in wave})
        errors: list[str] = []

        def release(tokens: float) -> None:
            for delay in (delay for delay in due if delay <= tokens):
                due[delay].set()

        async def ask(client: httpx.AsyncClient, request: Request, is_first: bool) -> bool:
            if not is_first:
                await due[request.delay].wait()
            answer = self._ask(client, request, release if is_first else lambda tokens: None, errors)
            try:
                await asyncio.wait_for(answer, request.abort_after_seconds)
            except asyncio.TimeoutError:
                pass
            except _Refused as error:
                errors.append(str(error))
                return False
            except httpx.HTTPError as error:
                errors.append(f"the connection to vLLM broke ({type(error).__name__})")
                return False
            finally:
                if is_first:
                    release(float("inf"))
            return True

        release(0)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(**self._options, timeout=None, limits=limits) as client:
            tasks = [asyncio.create_task(ask(client, request, not index)) for index, request in enumerate(wave)]
            while not cancelled.is_set() and (await asyncio.wait(tasks, timeout=0.1))[1]:
                pass
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        return Sent(sum(not task.cancelled() and task.result() for task in tasks), errors)

    async def _ask(
        self, client: httpx.AsyncClient, request: Request, on_tokens: Callable[[float], None], errors: list[str]
    ) -> None:
        route = "/v1/chat/completions" if request.is_chat else "/v1/completions"
        body, choices = self._body(request), 1 if isinstance(request.prompts, str) else len(request.prompts)
        choices *= max(1, int(request.params.get("n", 1)))
        refusal = None
        # Behind an external load balancer, an API server has only some of the replicas.
        for headers in ({},) if request.replica is None else ({_REPLICA_HEADER: str(request.replica)}, {}):
            self._sent += choices
            async with client.stream("POST", route, json=body, headers=headers) as response:
                if response.is_success:
                    errors += [_NO_CHOICE_OF_REPLICA] * (refusal is not None)
                    await self._read(response, request, on_tokens)
                    return
                refusal = _Refused(f"vLLM answered {response.status_code}: {_message(await response.aread())}")
                self.progress_at = time.monotonic()
                if response.status_code >= 500:
                    break
        raise refusal or _Refused

    async def _read(self, response: httpx.Response, request: Request, on_tokens: Callable[[float], None]) -> None:
        tokens = 0
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                event = _parsed(line.removeprefix("data: "))
                if "error" in event:
                    raise _Refused(f"vLLM ended the stream with an error: {_message(line.removeprefix('data: '))}")
                # One event may hold several tokens.
                tokens = max(tokens + 1, (event.get("usage") or {}).get("completion_tokens") or 0)
                self.progress_at = time.monotonic()
                on_tokens(tokens)
                if request.abort_after_tokens and tokens >= request.abort_after_tokens:
                    return
        self.progress_at = time.monotonic()

    def _body(self, request: Request) -> dict[str, Any]:
        body = {"model": self._model["id"], "max_tokens": request.max_tokens, **request.params}
        if request.is_chat:
            body["messages"] = [{"role": "user", "content": request.prompts}]
        else:
            body["prompt"] = request.prompts[0] if len(request.prompts) == 1 else request.prompts
        if request.streams:
            body |= {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        if () < self._release < _FIRST_WITH_STRUCTURED_OUTPUTS:
            for kind, grammar in body.pop("structured_outputs", {}).items():
                body |= {"guided_json": {"type": "object"}} if kind == "json_object" else {f"guided_{kind}": grammar}
        return body


def _parsed(text: str | bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}


def _message(body: str | bytes) -> str:
    answer = _parsed(body)
    error = answer.get("error", answer)
    message = error.get("message") if isinstance(error, dict) else error
    return " ".join(str(message or "it gave no reason").split())[:_MAX_MESSAGE]
