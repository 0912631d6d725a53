"""Builds a sidecar and serves it over HTTP."""

import asyncio
import gc
import ipaddress
import logging
import socket

import uvicorn

from stallscope.cli.settings import Settings
from stallscope.incidents.ledger import Ledger
from stallscope.incidents.store import IncidentStore
from stallscope.sources.folder import JournalFolder
from stallscope.sources.peers import roster
from stallscope.watch.readings import Readings
from stallscope.watch.sidecar import Sidecar
from stallscope.watch.unprobed import Attacher
from stallscope_exporters.api import create_app

log = logging.getLogger("stallscope")

_TICK_SECONDS = 0.5


def start_sidecar(settings: Settings, supervisor: str | None = None, *, attach: bool = False) -> Sidecar:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s stallscope: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    peers = roster.Roster(roster.parse(settings.peers), settings.token)
    readings = Readings(JournalFolder(settings.dir, supervisor), settings.limits, peers)
    ledger = Ledger(IncidentStore(settings.state_dir / "incidents"))
    sidecar = Sidecar(
        readings,
        ledger,
        terminates=settings.on_hang == "terminate",
        attacher=Attacher(settings.limits) if attach else None,
    )
    sidecar.start()
    return sidecar


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def serve(sidecar: Sidecar, settings: Settings, listener: socket.socket) -> None:
    """Until a stop signal if this is the main thread, and otherwise for ever."""
    host, port = listener.getsockname()[:2]
    if not settings.token and not ipaddress.ip_address(host).is_loopback:
        log.warning("Listening beyond loopback with no STALLSCOPE_TOKEN: anyone who reaches the port can read stacks.")
    log.info("Watching %s; see http://%s:%d/diagnose", settings.dir, f"[{host}]" if ":" in host else host, port)
    config = uvicorn.Config(create_app(sidecar, settings.token), log_level="warning", timeout_graceful_shutdown=2)
    gc.freeze()  # each full collection would walk all that has been imported
    _Server(config).run([listener])


class _Server(uvicorn.Server):
    async def main_loop(self) -> None:
        """uvicorn's own looks for a stop signal ten times a second, which is a tenth of what a sidecar costs."""
        while not await self.on_tick(0):
            await asyncio.sleep(_TICK_SECONDS)
