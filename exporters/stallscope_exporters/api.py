"""The HTTP routes."""

import secrets
from dataclasses import asdict, replace
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from stallscope import __version__
from stallscope.model.diagnosis import DIAGNOSIS, Diagnosis, Incident
from stallscope.model.finding import Status
from stallscope_exporters import prometheus, report
from stallscope_exporters.backend import Backend

Format = Literal["json", "text", "markdown"]


def create_app(backend: Backend, token: str | None = None) -> FastAPI:
    def authorize(authorization: Annotated[str, Header()] = "") -> None:
        scheme, _, given = authorization.partition(" ")
        if token and not (scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), token.encode())):
            detail = "Send the sidecar's STALLSCOPE_TOKEN as `Authorization: Bearer TOKEN`."
            raise HTTPException(401, detail, headers={"WWW-Authenticate": "Bearer"})

    # The generated pages would load scripts from elsewhere.
    app = FastAPI(title="stallscope", version=__version__, openapi_url=None)
    app.include_router(_open_routes(backend))
    app.include_router(_guarded_routes(backend), dependencies=[Depends(authorize)])
    return app


def _diagnosis(backend: Backend, deployment: str | None, *, stacks: bool = False) -> Diagnosis:
    diagnosis = backend.diagnosis(stacks=stacks)
    return diagnosis if deployment is None else diagnosis.only(deployment)


def _open_routes(backend: Backend) -> APIRouter:
    """These run on the event loop, so that requests which wait for stacks cannot hold them up."""
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok" if backend.works else "stuck"}, 200 if backend.works else 503)

    @routes.get("/health/vllm")
    async def vllm_health(deployment: str | None = None) -> Response:
        status = _diagnosis(backend, deployment).status
        return JSONResponse({"status": status}, 503 if status in (Status.HUNG, Status.CRASHED) else 200)

    @routes.get("/metrics")
    async def metrics(deployment: str | None = None) -> Response:
        tally = backend.tally()
        tally = replace(tally, incidents={key: n for key, n in tally.incidents.items() if deployment in (None, key[0])})
        return Response(prometheus.scrape(_diagnosis(backend, deployment), tally), media_type=CONTENT_TYPE_LATEST)

    return routes


def _guarded_routes(backend: Backend) -> APIRouter:
    routes = APIRouter()

    def find(incident_id: str, deployment: str | None) -> Incident:
        incident = backend.incidents.get(incident_id)
        if incident is None or deployment not in (None, incident.deployment):
            raise HTTPException(404, "There is no such incident. GET /incidents lists those that are kept.")
        return incident

    @routes.get("/diagnose")
    def diagnose(deployment: str | None = None, format: Format = "json", stacks: bool = False) -> Response:
        return _render(_diagnosis(backend, deployment, stacks=stacks), format)

    @routes.get("/incidents")
    def incidents(deployment: str | None = None) -> Response:
        summaries = backend.incidents.summaries()
        return JSONResponse(
            {"incidents": [asdict(each) for each in summaries if deployment in (None, each.deployment)]}
        )

    @routes.get("/incidents/{incident_id}")
    def incident(incident_id: str, deployment: str | None = None, format: Format = "json") -> Response:
        return _render(find(incident_id, deployment).diagnosis, format)

    @routes.get("/incidents/{incident_id}/bundle")
    def bundle(incident_id: str, deployment: str | None = None) -> Response:
        found = find(incident_id, deployment)
        reports = {"report.txt": report.text(found.diagnosis), "report.md": report.markdown(found.diagnosis)}
        headers = {"Content-Disposition": f'attachment; filename="stallscope-{found.id}.tar.gz"'}
        return Response(backend.incidents.bundle(found.id, reports), media_type="application/gzip", headers=headers)

    return routes


def _render(diagnosis: Diagnosis, format: Format) -> Response:
    headers = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
    if format == "json":
        return Response(DIAGNOSIS.dump_json(diagnosis), media_type="application/json", headers=headers)
    if format == "text":
        return Response(report.text(diagnosis), media_type="text/plain", headers=headers)
    return Response(report.markdown(diagnosis), media_type="text/markdown", headers=headers)
