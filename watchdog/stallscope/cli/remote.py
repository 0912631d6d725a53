"""Asks a running sidecar."""

import httpx
from pydantic import ValidationError

from stallscope.cli.errors import UsageError
from stallscope.model.diagnosis import DIAGNOSIS, Diagnosis


def diagnosis(address: str, token: str | None) -> Diagnosis:
    try:
        url = httpx.URL(address if "://" in address else f"http://{address}")
        if not url.path.endswith("/diagnose") and "/incidents/" not in url.path:
            url = url.copy_with(path=url.path.rstrip("/") + "/diagnose")
        response = httpx.get(url, headers={"Authorization": f"Bearer {token}"} if token else {}, timeout=15)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise UsageError(f"cannot reach {address!r} ({error}). Is `stallscope serve` running there?") from None
    if response.status_code == 401:
        raise UsageError(f"{address!r} wants a token. Set STALLSCOPE_TOKEN to the sidecar's.")
    try:
        return DIAGNOSIS.validate_json(response.content)
    except ValidationError:
        problem = f"{address!r} answered {response.status_code}, and not with a diagnosis"
        raise UsageError(f"{problem}. Give the sidecar's port (9828 by default), not vLLM's.") from None
