"""Builds a sidecar and serves it over HTTP."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import resource
import socket

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from stallscope.incidents.event_log import LineFormatter
from stallscope.incidents.store import IncidentStore
from stallscope.incidents.tracker import IncidentTracker
from stallscope.peers import discovery
from stallscope.probeless.sampling import Attacher
from stallscope.settings import Settings
from stallscope.sources.folder import JournalFolder
from stallscope.watch.sidecar import Sidecar
from stallscope.watch.snapshot_reader import SnapshotReader
from stallscope_exporters.api import create_app

log = logging.getLogger("stallscope")

_TICK_SECONDS = 0.5
# Together they stay well under the usual limit of 1,024 open files, which the journals and py-spy share.
_MAX_CONNECTIONS = 256
_ACCEPTED_AT_ONCE = 64


def start_sidecar(settings: Settings, supervisor: str | None = None, *, attach: bool = False) -> Sidecar:
    handler = logging.StreamHandler()
    handler.setFormatter(LineFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # each journal is kept open
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    peers = discovery.PeerDiscovery(discovery.parse(settings.peers), settings.token)
    reader = SnapshotReader(JournalFolder(settings.dir, supervisor), settings.limits, peers)
    tracker = IncidentTracker(IncidentStore(settings.state_dir / "incidents"), str(settings.dir))
    sidecar = Sidecar(
        reader,
        tracker,
        terminates=settings.on_hang == "terminate",
        kills_per_hour=settings.kills_per_hour,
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
    config = uvicorn.Config(
        create_app(sidecar, settings.token),
        http=_Connection,
        backlog=_ACCEPTED_AT_ONCE,
        log_level="warning",
        timeout_graceful_shutdown=2,
    )
    gc.freeze()  # each full collection would walk all that has been imported
    _Server(config).run([listener])


class _Connection(H11Protocol):
    """Makes room for itself, since uvicorn keeps a connection that never sends a request for ever."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._made = self.loop.time()
        super().connection_made(transport)
        if len(self.connections) > _MAX_CONNECTIONS:
            still_open = [each for each in self.connections if isinstance(each, _Connection) and each._is_open]
            if len(still_open) > _MAX_CONNECTIONS:
                min(still_open, key=lambda each: (each._is_busy, each._made)).transport.abort()

    @property
    def _is_open(self) -> bool:
        return not self.transport.is_closing()

    @property
    def _is_busy(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete and not self.cycle.more_body


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """asyncio has one number for how many connections it accepts at once and how many the kernel may queue."""
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)

    async def main_loop(self) -> None:
        """uvicorn's own looks for a stop signal ten times a second, which is a tenth of what a sidecar costs."""
        while not await self.on_tick(0):
            await asyncio.sleep(_TICK_SECONDS)
