"""The web page: one document with no outside assets, and the route from which its script refreshes it."""

import base64
import functools
import hashlib
import time
from dataclasses import fields
from importlib import resources
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic_core import to_json

from stallscope.model.diagnosis import Diagnosis, IncidentSummary, ProcessReport
from stallscope_exporters.backend import Backend
from stallscope_exporters.responses import digest, respond

_SCRIPTS = ("dom.js", "ranks.js", "timeline.js", "sections.js", "evidence.js", "sidecar.js", "app.js")
_INCIDENTS_PER_PAGE = 20


@functools.cache
def _asset(name: str) -> str:
    return (resources.files("stallscope_exporters") / "web" / name).read_text("utf-8")


def _script() -> str:
    return "\n".join(map(_asset, _SCRIPTS))


def html() -> str:
    return _asset("index.html").replace("/* style */", _asset("page.css")).replace("/* script */", _script())


@functools.cache
def policy() -> str:
    """The Content-Security-Policy. Only our own script and style run, whatever a name or a path from vLLM holds."""
    script, style = (
        base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (_script(), _asset("page.css"))
    )
    own = f"script-src 'sha256-{script}'; style-src 'sha256-{style}'; connect-src 'self'; img-src data:"
    return f"default-src 'none'; {own}; base-uri 'none'; form-action 'none'"


def router(backend: Backend) -> APIRouter:
    routes = APIRouter(prefix="/page")

    @routes.get("/changes")
    def changes(
        request: Request,
        deployment: str | None = None,
        incident: str | None = None,
        offset: Annotated[int, Query(ge=0)] = 0,
        have: str = "",
    ) -> Response:
        """The parts of the page's content that the browser lacks, each as [digest, value].

        `have` lists the digests of the parts that it has, with dots between them. During a hang nearly nothing changes.
        """
        known, changed = set(have.split(".")), {}
        for name, value in _content(backend, deployment, incident, offset).items():
            if (version := digest(to_json((name, value)))) not in known:
                changed[name] = version, value
        return respond(request, to_json(changed, inf_nan_mode="null"))

    return routes


def _content(backend: Backend, deployment: str | None, incident_id: str | None, offset: int) -> dict[str, object]:
    """Everything that the web page shows, in named parts."""
    live = backend.diagnosis()
    if incident_id is None:
        name = deployment or next((worst.name for worst in live.deployments), None)
        shown = live.only(name)
        incident_id = next((finding.incident for finding in shown.findings), None)
        incident, is_live = backend.incidents.get(incident_id) if incident_id else None, True
    else:
        # An incident that still goes on is shown as it is now, and any other as it was stored.
        incident = backend.incidents.get(incident_id)
        causes = {finding.deployment: finding for finding in reversed(live.findings)}
        name = next((name for name, cause in causes.items() if cause.incident == incident_id), None)
        stored = incident.diagnosis if incident else Diagnosis(status=live.status)
        shown, is_live = (stored, False) if name is None else (live.only(name), True)
    listed = [summary for summary in backend.incidents.summaries() if deployment in (None, summary.deployment)]
    return {
        "now": time.time(),
        "is_live": is_live,
        "deployments": [{"name": d.name, "status": d.status, "succeeded": d.succeeded} for d in live.deployments],
        "incident": incident and {**_row(incident), "events": incident.events},
        "incidents": [_row(summary) for summary in listed[offset:][:_INCIDENTS_PER_PAGE]],
        "paging": {"offset": offset, "size": _INCIDENTS_PER_PAGE, "total": len(listed)},
        **{f"diagnosis.{f.name}": getattr(shown, f.name) for f in fields(Diagnosis) if f.name != "processes"},
        # Each field of the processes is a part of its own, so that a counter that moves does not resend the stacks.
        **{f"processes.{f.name}": [getattr(p, f.name) for p in shown.processes] for f in fields(ProcessReport)},
    }


def _row(incident: IncidentSummary) -> dict[str, object]:
    return {field.name: getattr(incident, field.name) for field in fields(IncidentSummary) if field.name != "events"}
