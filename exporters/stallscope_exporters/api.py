"""The HTTP routes."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from stallscope import __version__
from stallscope.model.diagnosis import Diagnosis
from stallscope.model.finding import Status
from stallscope_exporters import incident_routes, page, prometheus
from stallscope_exporters.access import Access
from stallscope_exporters.backend import Backend
from stallscope_exporters.responses import Format, render

_STACKS_APART_SECONDS = 0.1
_MAX_REQUEST_BYTES = 1 << 18
_CHECK_METHODS = ["GET", "HEAD", "OPTIONS"]  # HAProxy asks with OPTIONS by default


class _NotFound(Exception):
    """A health route was asked about a deployment or a replica that does not exist."""

    def __init__(self, details: dict[str, object]) -> None:
        self.response = JSONResponse({"ready": False, "status": Status.UNKNOWN, **details}, 404)


def create_app(backend: Backend, access: Access, page_url: str | None = None) -> FastAPI:
    # The generated pages would load scripts from elsewhere.
    app = FastAPI(title="stallscope", version=__version__, openapi_url=None)
    app.include_router(_open_routes(backend, page_url))
    app.include_router(_guarded_routes(backend), dependencies=[Depends(access.require)])
    app.include_router(_peer_routes(backend), dependencies=[Depends(access.require)])

    @app.exception_handler(_NotFound)
    async def not_found(_: Request, error: _NotFound) -> Response:
        return error.response

    @app.get("/")
    async def web_page(request: Request) -> Response:
        """A refusal carries the page too, since the page holds no data and asks for the token."""
        refusal = access.refusal(request)
        headers = {"Content-Security-Policy": page.policy(), **((refusal and refusal.headers) or {})}
        return Response(page.html(), refusal.status_code if refusal else 200, headers, "text/html")

    return app


def _diagnosis(backend: Backend, deployment: str | None, *, stacks: bool = False) -> Diagnosis:
    diagnosis = backend.diagnosis(stacks=stacks)
    return diagnosis if deployment is None else diagnosis.only(deployment)


def _if_unknown(deployment: str | None, names: list[str]) -> dict[str, object]:
    if deployment is None or deployment in names:
        return {}
    return {"detail": f"No deployment is called {deployment!r}.", "deployments": sorted(set(names))}


def _open_routes(backend: Backend, page_url: str | None) -> APIRouter:
    """These run on the event loop, so that requests which wait for stacks cannot hold them up."""
    routes = APIRouter()
    brief = backend.brief_diagnosis

    @routes.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok" if backend.works else "stuck"}, 200 if backend.works else 503)

    def serving(deployment: str | None, replica: int | None) -> tuple[Status, bool]:
        """A name that does not exist must not look like a server that is ready."""
        whole = brief()
        names = [known.name for known in whole.deployments]
        if names and (unknown := _if_unknown(deployment, names)):
            raise _NotFound(unknown)
        asked = whole if deployment is None else whole.only(whole.serving_as(deployment))
        if replica is None:
            return asked.status, asked.ready is not False
        if (found := asked.of_replica(replica)) is None:
            known = sorted({number for own in asked.deployments for number in own.replicas})
            raise _NotFound({"detail": f"There is no replica {replica}.", "replicas": known})
        return found

    @routes.api_route("/health/vllm", methods=_CHECK_METHODS)
    async def vllm_health(deployment: str | None = None, replica: int | None = None) -> Response:
        status, _ = serving(deployment, replica)
        return JSONResponse({"status": status}, 503 if status in (Status.HUNG, Status.CRASHED) else 200)

    @routes.api_route("/ready", methods=_CHECK_METHODS)
    async def ready(deployment: str | None = None, replica: int | None = None) -> Response:
        status, is_ready = serving(deployment, replica)
        return JSONResponse({"ready": is_ready, "status": status}, 200 if is_ready else 503)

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
        return Response(prometheus.scrape(diagnosis, tally, page_url), media_type=CONTENT_TYPE_LATEST)

    return routes


def _guarded_routes(backend: Backend) -> APIRouter:
    routes, turn = APIRouter(), asyncio.Lock()
    routes.include_router(incident_routes.router(backend))
    routes.include_router(page.router(backend))

    @routes.get("/diagnose")
    async def diagnose(
        request: Request, deployment: str | None = None, format: Format = "json", stacks: bool = False
    ) -> Response:
        def answer() -> Response:
            return render(request, _diagnosis(backend, deployment, stacks=stacks), format)

        if not stacks:
            return await run_in_threadpool(answer)
        async with turn:  # a flood takes neither vLLM's CPU nor the threads that other requests need
            await asyncio.sleep(_STACKS_APART_SECONDS)
            return await run_in_threadpool(answer)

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
