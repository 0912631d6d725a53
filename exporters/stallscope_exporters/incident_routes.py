"""The HTTP routes for stored incidents."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic_core import to_json

from stallscope.model.diagnosis import Incident
from stallscope_exporters import bug_report
from stallscope_exporters.backend import Backend
from stallscope_exporters.responses import Format, render, respond


def router(backend: Backend) -> APIRouter:
    routes = APIRouter(prefix="/incidents")

    def find(incident_id: str, deployment: str | None) -> Incident:
        incident = backend.incidents.get(incident_id)
        if incident is None or deployment not in (None, incident.deployment):
            raise HTTPException(404, "There is no such incident. GET /incidents lists those that are kept.")
        return incident

    @routes.get("")
    def incidents(
        request: Request,
        deployment: str | None = None,
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int | None, Query(ge=1)] = None,
    ) -> Response:
        summaries = backend.incidents.summaries()
        matching = [summary for summary in summaries if deployment in (None, summary.deployment)]
        body: dict[str, object] = {"incidents": matching[offset:][:limit]}
        if limit:
            body["total"] = len(matching)
        if deployment is not None and not matching:
            names = {summary.deployment for summary in summaries}
            names.update(running.name for running in backend.diagnosis().deployments)
            if deployment not in names:
                body |= {"detail": f"No deployment is called {deployment!r}.", "deployments": sorted(names)}
        return respond(request, to_json(body))

    @routes.get("/{incident_id}")
    def incident(
        request: Request, incident_id: str, deployment: str | None = None, format: Format = "json"
    ) -> Response:
        return render(request, find(incident_id, deployment).with_events, format)

    @routes.get("/{incident_id}/bundle")
    def bundle(incident_id: str, deployment: str | None = None) -> Response:
        found = find(incident_id, deployment)
        content = backend.incidents.bundle(found.id, bug_report.for_a_bundle(found))
        headers = {"Content-Disposition": f'attachment; filename="stallscope-{found.id}.tar.gz"'}
        return Response(content, media_type="application/gzip", headers=headers)

    return routes
