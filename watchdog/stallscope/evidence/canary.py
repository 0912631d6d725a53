"""Sends vLLM a canary: the smallest request that shows whether it serves."""

import asyncio
import time
from typing import TYPE_CHECKING, Literal

from stallscope.model.canary import Canary, CanaryKind
from stallscope_probe.journal.layout import CANARY_QUERY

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
