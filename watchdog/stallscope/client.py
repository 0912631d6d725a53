"""Asks a running sidecar."""

import os
from typing import TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError

from stallscope.model.diagnosis import DIAGNOSIS, Diagnosis, IncidentSummary
from stallscope.model.errors import SidecarError

_TIMEOUT_SECONDS = 15

Answer = TypeVar("Answer")


class _Incidents(BaseModel):
    incidents: list[IncidentSummary]


class Client:
    """`url` is the sidecar's, such as `http://127.0.0.1:9828`. `token` defaults to STALLSCOPE_TOKEN.

    Each method raises SidecarError if it gets no answer.
    """

    def __init__(self, url: str, token: str | None = None) -> None:
        self._address = url
        token = (os.environ.get("STALLSCOPE_TOKEN", "") if token is None else token).strip()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def diagnose(self, deployment: str | None = None, *, stacks: bool = False) -> Diagnosis:
        """The current diagnosis. With `stacks`, the sidecar takes fresh stacks first."""
        return self._parse(DIAGNOSIS, self._get("diagnose", deployment=deployment, stacks="true" if stacks else None))

    def incidents(self, deployment: str | None = None) -> list[IncidentSummary]:
        """Newest first."""
        return self._parse(TypeAdapter(_Incidents), self._get("incidents", deployment=deployment)).incidents

    def incident(self, incident_id: str) -> Diagnosis:
        """As it was stored, with its events."""
        return self._parse(DIAGNOSIS, self._of_incident(incident_id))

    def bundle(self, incident_id: str) -> bytes:
        """The incident's files as a .tar.gz, which `explain` reads."""
        response = self._of_incident(incident_id, "/bundle")
        if not response.is_success:
            raise self._no_sidecar(response)
        return response.content

    def _of_incident(self, incident_id: str, part: str = "") -> httpx.Response:
        response = self._get(f"incidents/{quote(incident_id, safe='')}{part}")
        if response.status_code == 404:
            raise SidecarError(
                f"{self._address!r} has no incident {incident_id!r}. `incidents()` lists the stored ones."
            )
        return response

    def _get(self, route: str, **parameters: str | None) -> httpx.Response:
        try:
            url = httpx.URL(self._address if "://" in self._address else f"http://{self._address}")
            # People paste the address of a diagnosis, or of an incident.
            if route != "diagnose" or "/incidents/" not in url.path:
                base = url.path.partition("/incidents/")[0].removesuffix("/diagnose").rstrip("/")
                url = url.copy_with(path=f"{base}/{route}")
            url = url.copy_merge_params({name: value for name, value in parameters.items() if value is not None})
            response = httpx.get(url, headers=self._headers, timeout=_TIMEOUT_SECONDS)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            problem = f"cannot reach {self._address!r} ({error})"
            raise SidecarError(f"{problem}. Is `stallscope serve` running there?") from None
        if response.status_code == 401:
            raise SidecarError(f"{self._address!r} needs a token. Set STALLSCOPE_TOKEN to that sidecar's token.")
        return response

    def _parse(self, kind: TypeAdapter[Answer], response: httpx.Response) -> Answer:
        try:
            return kind.validate_json(response.content)
        except ValidationError:
            raise self._no_sidecar(response) from None

    def _no_sidecar(self, response: httpx.Response) -> SidecarError:
        problem = f"{self._address!r} answered {response.status_code}, and not with a diagnosis"
        return SidecarError(f"{problem}. Give the sidecar's port (9828 by default), not vLLM's.")
