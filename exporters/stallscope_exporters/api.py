"""The HTTP routes."""

import asyncio
import ipaddress
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json

from stallscope import __version__
from stallscope.model.diagnosis import Incident
from stallscope.model.finding import Status
from stallscope_exporters import bug_report, page, prometheus
from stallscope_exporters.backend import Backend
from stallscope_exporters.responses import Format, render, respond

_STACKS_APART_SECONDS = 0.1
_MAX_REQUEST_BYTES = 1 << 18
_FAILED = (Status.HUNG, Status.CRASHED)
_CHECK_METHODS = ["GET", "HEAD", "OPTIONS"]  # HAProxy asks with OPTIONS by default


_ASK_FOR_TOKEN = {"WWW-Authenticate": "Bearer"}


@dataclass(frozen=True)
class Access:
    """Decides who may use the private routes, which give out stacks, incidents and bundles."""

    token: str | None = field(default=None, repr=False)
    is_on_loopback: bool = True
    own_names: Collection[str] = ()
    """Host names besides `localhost` under which the operator reaches this sidecar, in lower case."""

    def refusal(self, request: Request) -> HTTPException | None:
        if self.token:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), self.token.encode()):
                return None
            detail = "Send the sidecar's STALLSCOPE_TOKEN as `Authorization: Bearer TOKEN`."
            return HTTPException(401, detail, _ASK_FOR_TOKEN)
        if not self.is_on_loopback:
            detail = (
                "This sidecar can be reached from other machines and has no token. Restart it with STALLSCOPE_TOKEN "
                "set."
            )
            return HTTPException(401, detail, _ASK_FOR_TOKEN)
        # A web site can point its own name at 127.0.0.1, and its scripts then reach us from the operator's browser.
        if not self._is_own(request.headers.get("Host", "localhost")):
            detail = (
                "This sidecar has no token, so it answers only requests that are addressed to localhost or to the "
                "host in STALLSCOPE_PAGE_URL."
            )
            return HTTPException(403, detail)
        return None

    async def require(self, request: Request) -> None:
        if refusal := self.refusal(request):
            raise refusal

    def _is_own(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        try:
            return name in self.own_names or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return name.lower().removesuffix(".") in ("localhost", *self.own_names)


def create_app(backend: Backend, access: Access, page_url: str | None = None) -> FastAPI:
    # The generated pages would load scripts from elsewhere.
    app = FastAPI(title="stallscope", version=__version__, openapi_url=None)
    app.include_router(_open_routes(backend, page_url))
    app.include_router(_guarded_routes(backend), dependencies=[Depends(access.require)])
    app.include_router(_peer_routes(backend), dependencies=[Depends(access.require)])

    @app.get("/")
    async def web_page(request: Request) -> Response:
        """A refusal carries the page too, since the page holds no data and asks for the token."""
        refusal = access.refusal(request)
        headers = {"Content-Security-Policy": page.policy(), **((refusal and refusal.headers) or {})}
        return Response(page.html(), refusal.status_code if refusal else 200, headers, "text/html")

    return app


def _if_unknown(deployment: str | None, names: list[str]) -> dict[str, object]:
    if deployment is None or deployment in names:
        return {}
    return {"detail": f"No deployment is called {deployment!r}.", "deployments": sorted(set(names))}


def _answer(passes: bool, **body: object) -> Response:
    return JSONResponse(body, 200 if passes else 503)


def _open_routes(backend: Backend, page_url: str | None) -> APIRouter:
    """These run on the event loop, so that requests which wait for stacks cannot hold them up."""
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> Response:
        return _answer(backend.works, status="ok" if backend.works else "stuck")

    def check(deployment: str | None, replica: int | None, answer: Callable[[Status, bool], Response]) -> Response:
        """A name that does not exist must not look like a server that is ready."""
        whole = backend.diagnosis(with_peers=False)
        asked = whole.only(deployment and whole.serving_as(deployment))
        unknown = _if_unknown(deployment, [known.name for known in whole.deployments]) if whole.deployments else {}
        found = (asked.status, asked.ready is not False) if replica is None else asked.of_replica(replica)
        if found and not unknown:
            return answer(*found)
        replicas = sorted({number for own in asked.deployments for number in own.replicas})
        details = unknown or {"detail": f"There is no replica {replica}.", "replicas": replicas}
        return JSONResponse({"ready": False, "status": Status.UNKNOWN, **details}, 404)

    @routes.api_route("/health/vllm", methods=_CHECK_METHODS)
    async def vllm_health(deployment: str | None = None, replica: int | None = None) -> Response:
        return check(deployment, replica, lambda status, _: _answer(status not in _FAILED, status=status))

    @routes.api_route("/ready", methods=_CHECK_METHODS)
    async def ready(deployment: str | None = None, replica: int | None = None) -> Response:
        return check(deployment, replica, lambda status, is_ready: _answer(is_ready, ready=is_ready, status=status))

    @routes.get("/metrics")
    async def metrics(deployment: str | None = None) -> Response:
        diagnosis, tally = backend.diagnosis(with_peers=False).only(deployment), backend.tally().only(deployment)
        return Response(prometheus.scrape(diagnosis, tally, page_url), media_type=CONTENT_TYPE_LATEST)

    return routes


def _guarded_routes(backend: Backend) -> APIRouter:
    routes, turn = APIRouter(), asyncio.Lock()
    routes.include_router(_incident_routes(backend))
    routes.include_router(page.router(backend))

    @routes.get("/diagnose")
    async def diagnose(
        request: Request, deployment: str | None = None, format: Format = "json", stacks: bool = False
    ) -> Response:
        def answer() -> Response:
            return render(request, backend.diagnosis(stacks=stacks).only(deployment), format)

        if not stacks:
            return await run_in_threadpool(answer)
        async with turn:  # a flood takes neither vLLM's CPU nor the threads that other requests need
            await asyncio.sleep(_STACKS_APART_SECONDS)
            return await run_in_threadpool(answer)

    return routes


def _incident_routes(backend: Backend) -> APIRouter:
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
            running = [known.name for known in backend.diagnosis().deployments]
            body |= _if_unknown(deployment, [*running, *(summary.deployment for summary in summaries)])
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
            raise HTTPException(400, "This route is only for other sidecars, and the request is not valid.") from None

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
