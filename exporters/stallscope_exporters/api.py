"""The HTTP routes."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from stallscope import __version__
from stallscope.model.diagnosis import DIAGNOSIS, DeploymentReport, Diagnosis, Incident
from stallscope.model.finding import Status, worst
from stallscope_exporters import page, prometheus, report
from stallscope_exporters.backend import Backend

Format = Literal["json", "text", "markdown"]

_STACKS_APART_SECONDS = 0.1
_MAX_REQUEST_BYTES = 1 << 18


def create_app(backend: Backend, token: str | None = None) -> FastAPI:
    def admits(authorization: str) -> bool:
        scheme, _, given = authorization.partition(" ")
        return not token or (scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), token.encode()))

    async def authorize(authorization: Annotated[str, Header()] = "") -> None:
        if not admits(authorization):
            detail = "Send the sidecar's STALLSCOPE_TOKEN as `Authorization: Bearer TOKEN`."
            raise HTTPException(401, detail, headers={"WWW-Authenticate": "Bearer"})

    # The generated pages would load scripts from elsewhere.
    app = FastAPI(title="stallscope", version=__version__, openapi_url=None)
    app.include_router(_open_routes(backend))
    app.include_router(_guarded_routes(backend), dependencies=[Depends(authorize)])
    app.include_router(_peer_routes(backend), dependencies=[Depends(authorize)])

    @app.get("/")
    async def web_page(authorization: Annotated[str, Header()] = "") -> Response:
        """A link cannot carry a token, so the refusal is the page too. It holds no data, and asks for the token."""
        refusal = {} if admits(authorization) else {"WWW-Authenticate": "Bearer"}
        headers = {"Content-Security-Policy": page.policy(), **refusal}
        return Response(page.html(), 401 if refusal else 200, headers, "text/html")

    return app


def _diagnosis(backend: Backend, deployment: str | None, *, stacks: bool = False) -> Diagnosis:
    diagnosis = backend.diagnosis(stacks=stacks)
    return diagnosis if deployment is None else diagnosis.only(deployment)


def _if_unknown(deployment: str | None, names: list[str]) -> dict[str, object]:
    if deployment is None or deployment in names:
        return {}
    return {"detail": f"No deployment is called {deployment!r}.", "deployments": sorted(set(names))}


def _counted(diagnosis: Diagnosis) -> Sequence[DeploymentReport]:
    return [each for each in diagnosis.deployments if not each.succeeded] or diagnosis.deployments


def _is_ready(deployment: DeploymentReport, replica: int | None) -> bool:
    if replica in deployment.replicas:
        return replica not in deployment.unready_replicas
    # A replica that is not in sight yet starts with its deployment.
    return deployment.ready is not False or (replica is not None and deployment.status is not Status.STARTING)


def _of_replica(diagnosis: Diagnosis, replica: int) -> dict[str, object]:
    counted = _counted(diagnosis)
    if statuses := [each.replicas[replica] for each in counted if replica in each.replicas]:
        return {"status": worst(statuses)}
    known = sorted({number for each in counted for number in each.replicas})
    return {"status": Status.UNKNOWN, "detail": f"No replica {replica} is in sight.", "replicas": known}


def _open_routes(backend: Backend) -> APIRouter:
    """These run on the event loop, so that requests which wait for stacks cannot hold them up."""
    routes = APIRouter()
    brief = backend.brief_diagnosis

    @routes.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok" if backend.works else "stuck"}, 200 if backend.works else 503)

    def narrowed(deployment: str | None, replica: int | None) -> tuple[Diagnosis, dict[str, object]]:
        whole = brief()
        asked = whole if deployment is None else whole.only(whole.serving_as(deployment))
        body = {"status": asked.status, **_if_unknown(deployment, [each.name for each in whole.deployments])}
        if replica is not None:
            body = {**_of_replica(asked, replica), **{key: value for key, value in body.items() if key != "status"}}
        return asked, body

    @routes.api_route("/health/vllm", methods=["GET", "HEAD"])
    async def vllm_health(deployment: str | None = None, replica: int | None = None) -> Response:
        _, body = narrowed(deployment, replica)
        return JSONResponse(body, 503 if body["status"] in (Status.HUNG, Status.CRASHED) else 200)

    @routes.api_route("/ready", methods=["GET", "HEAD", "OPTIONS"])  # HAProxy asks with OPTIONS by default
    async def ready(deployment: str | None = None, replica: int | None = None) -> Response:
        asked, body = narrowed(deployment, replica)
        is_ready = all(_is_ready(each, replica) for each in _counted(asked))
        return JSONResponse({"ready": is_ready, **body}, 200 if is_ready else 503)

    @routes.get("/metrics")
    async def metrics(deployment: str | None = None) -> Response:
        tally = backend.tally()
        tally = replace(tally, incidents={key: n for key, n in tally.incidents.items() if deployment in (None, key[0])})
        tally = replace(tally, hangs={name: n for name, n in tally.hangs.items() if deployment in (None, name)})
        ended = {key: n for key, n in tally.terminations.items() if deployment in (None, key[0])}
        outages = tuple(each for each in tally.outages if deployment in (None, each.deployment))
        tally = replace(tally, terminations=ended, outages=outages)
        tally = replace(tally, ongoing=tuple(i for i in tally.ongoing if deployment in (None, i.deployment)))
        diagnosis = brief() if deployment is None else brief().only(deployment)
        return Response(prometheus.scrape(diagnosis, tally), media_type=CONTENT_TYPE_LATEST)

    return routes


def _guarded_routes(backend: Backend) -> APIRouter:
    routes, turn = APIRouter(), asyncio.Lock()

    def find(incident_id: str, deployment: str | None) -> Incident:
        incident = backend.incidents.get(incident_id)
        if incident is None or deployment not in (None, incident.deployment):
            raise HTTPException(404, "There is no such incident. GET /incidents lists those that are kept.")
        return incident

    @routes.get("/diagnose")
    async def diagnose(deployment: str | None = None, format: Format = "json", stacks: bool = False) -> Response:
        def answer() -> Response:
            return _render(_diagnosis(backend, deployment, stacks=stacks), format)

        if not stacks:
            return await run_in_threadpool(answer)
        async with turn:  # a flood takes neither vLLM's CPU nor the threads that other requests need
            await asyncio.sleep(_STACKS_APART_SECONDS)
            return await run_in_threadpool(answer)

    @routes.get("/incidents")
    def incidents(deployment: str | None = None) -> Response:
        summaries = backend.incidents.summaries()
        names = [*(each.deployment for each in summaries), *(each.name for each in backend.diagnosis().deployments)]
        listed = [asdict(each) for each in summaries if deployment in (None, each.deployment)]
        return JSONResponse({"incidents": listed, **_if_unknown(deployment, names)})

    @routes.get("/incidents/{incident_id}")
    def incident(incident_id: str, deployment: str | None = None, format: Format = "json") -> Response:
        return _render(find(incident_id, deployment).with_events, format)

    @routes.get("/incidents/{incident_id}/bundle")
    def bundle(incident_id: str, deployment: str | None = None) -> Response:
        found = find(incident_id, deployment)
        reports = report.for_a_bundle(found)
        headers = {"Content-Disposition": f'attachment; filename="stallscope-{found.id}.tar.gz"'}
        return Response(backend.incidents.bundle(found.id, reports), media_type="application/gzip", headers=headers)

    return routes


def _peer_routes(backend: Backend) -> APIRouter:
    routes = APIRouter(prefix="/peer")

    async def answer(request: Request, reply: Callable[[bytes], bytes]) -> Response:
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > _MAX_REQUEST_BYTES:
                raise HTTPException(413, "This route is for other sidecars, whose requests are small.")
        try:
            return Response(await run_in_threadpool(reply, body), media_type="application/json")
        except ValueError:
            raise HTTPException(400, "This route is for other sidecars, and this is no request of theirs.") from None

    @routes.get("/snapshot")
    async def snapshot() -> Response:
        return Response(backend.peers.snapshot(), media_type="application/json")

    @routes.post("/operations")
    async def operations(request: Request) -> Response:
        return await answer(request, backend.peers.operations)

    @routes.post("/evidence")
    async def evidence(request: Request) -> Response:
        return await answer(request, backend.peers.evidence)

    return routes


def _render(diagnosis: Diagnosis, format: Format) -> Response:
    headers = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
    if format == "json":
        return Response(DIAGNOSIS.dump_json(diagnosis), media_type="application/json", headers=headers)
    if format == "text":
        return Response(report.text(diagnosis), media_type="text/plain", headers=headers)
    return Response(report.markdown(diagnosis), media_type="text/markdown", headers=headers)
