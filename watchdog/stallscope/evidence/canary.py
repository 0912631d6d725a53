"""Sends vLLM a canary: the smallest request that shows whether it serves."""

import asyncio
import time
from typing import TYPE_CHECKING, Literal

from stallscope.model.canary import Canary

if TYPE_CHECKING:
    import httpx

_HEALTH, _COMPLETION = "/health_generate", "/v1/completions"
_NOT_SERVING = ("probe_timeout", "probe_failed", "engine_dead")
_GRACE_SECONDS = 1.0

Result = tuple[Literal["answered", "unanswered", "refused"], str]


def send(
    url: str, token: str | None, seconds: float, *, needs_a_token: bool = False, replica: int | None = None
) -> Canary:
    """With `needs_a_token` it asks for a completion, since /health_generate passes any engine whose loop turns."""
    import httpx  # only here, so that a sidecar without a canary does not pay its memory

    sent, began, route = time.time(), time.monotonic(), _COMPLETION if needs_a_token else _HEALTH
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    # Connecting times out first, since a server that cannot be reached is no evidence of a stall.
    timeout = httpx.Timeout(None, connect=seconds + _GRACE_SECONDS / 2)
    client = httpx.AsyncClient(base_url=url, headers=headers, timeout=timeout, trust_env=False)

    async def ask() -> httpx.Response:
        nonlocal route
        async with client:
            response = None if needs_a_token else await client.get(_HEALTH, params={"timeout_s": seconds})
            if response is None or response.status_code == 404:
                route = _COMPLETION
                response = await _complete(client, replica)
            return response

    try:
        # httpx's own timeouts start again with each byte, so they would never end an answer that drips in.
        result = _result_of(asyncio.run(asyncio.wait_for(ask(), seconds + _GRACE_SECONDS)))
    except asyncio.TimeoutError:
        result = "unanswered", "no answer came"
    except httpx.HTTPError as error:
        result = "refused", f"vLLM cannot be reached ({type(error).__name__}); check STALLSCOPE_CANARY_URL"
    return Canary(result[0], route, sent, time.monotonic() - began, result[1])


async def _complete(client: "httpx.AsyncClient", replica: int | None) -> "httpx.Response":
    models = await client.get("/v1/models")
    if not models.is_success:
        return models
    listed = _json(models).get("data")
    model = listed[0].get("id") if isinstance(listed, list) and listed and isinstance(listed[0], dict) else None
    headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}
    # A token's id, since the server may have no tokenizer.
    return await client.post(_COMPLETION, json={"model": model, "prompt": [1], "max_tokens": 1}, headers=headers)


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
