"""Builds a sidecar and serves it over HTTP."""

import asyncio
import contextlib
import fcntl
import functools
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from stallscope.cli.own_settings import OwnSettings
from stallscope.incidents.archive import BundleArchive
from stallscope.incidents.event_log import LineFormatter
from stallscope.incidents.store import IncidentStore
from stallscope.incidents.tracker import IncidentTracker
from stallscope.model.diagnosis import Incident
from stallscope.model.errors import InputError
from stallscope.peers.client import Address
from stallscope.settings import Settings
from stallscope.watch.log_summary import LogSummaries, Records, VllmLog, to_own_log
from stallscope.watch.recovery import PRIVILEGES
from stallscope.watch.sidecar import Sidecar
from stallscope.watch.webhook import Webhook
from stallscope_exporters import bug_report, chat
from stallscope_exporters.api import Access, create_app

log = logging.getLogger("stallscope")

_TICK_SECONDS = 0.5
# Together they stay well under the usual limit of 1,024 open files, which the journals and py-spy share.
_MAX_CONNECTIONS = 256
_ACCEPTED_AT_ONCE = 64
# Longer than a kill takes to finish, and than most supervisors take to start vLLM again.
_LINGER_SECONDS = 20.0


def start_sidecar(
    settings: Settings,
    supervisor: str | None = None,
    *,
    attach: bool = False,
    is_autostarted: bool = False,
    problems: Sequence[str] = (),
) -> Sidecar:
    """`supervisor` is given under `stallscope run`. `problems` are for the log of each vLLM that autostarts it."""
    handler = logging.StreamHandler()
    handler.setFormatter(LineFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # each journal is kept open
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    store = IncidentStore(settings.state_dir / "incidents")
    tracker = IncidentTracker(store, str(settings.dir))
    vllm_log = VllmLog(settings.dir, lambda: sidecar.deployments)
    # Under `run` and `serve`, the sidecar's settings hold for every deployment.
    own = OwnSettings(settings, vllm_log, problems)
    settings_of, settings_named = (own.of, own.named) if is_autostarted else (None, lambda name: settings)
    link_to = functools.partial(chat.link_to, page_url=_page_url(settings))

    def headline(incident: Incident) -> Records:
        return [(logging.ERROR, chat.headline(incident, link_to(incident)))]

    def summary(incident: Incident) -> Records:
        return [*headline(incident), (logging.WARNING, chat.short_report(incident))]

    outlets = [
        Webhook(tracker, lambda name: settings_named(name).webhook_url, link_to, chat.text),
        BundleArchive(store, lambda name: settings_named(name).bundle_url, bug_report.for_a_bundle),
        LogSummaries(store, "logged", summary, to_own_log),
    ]
    if supervisor is None:  # under `run`, our log is vLLM's. Under autostart, vLLM's is the only one that is kept.
        outlets.append(LogSummaries(store, "logged-by-vllm", summary if is_autostarted else headline, vllm_log.write))
    sidecar: Sidecar = Sidecar(
        settings, tracker, outlets, settings_of=settings_of, supervisor=supervisor, attach=attach
    )
    sidecar.start()
    return sidecar


def run_alone(settings: Settings, *, attach: bool, is_autostarted: bool) -> None:
    """Runs until a stop signal. An autostarted sidecar keeps running without HTTP if its port is taken."""
    listener, problems = None, []
    if is_autostarted:
        _step_aside()
    try:
        listener = listen(settings)
        settings.port = listener.getsockname()[1]
    except OSError as error:
        problem = f"cannot listen on {settings.host}:{settings.port} ({error.strerror})"
        if not is_autostarted:
            raise InputError(f"{problem}. Choose another --host or --port.") from None
        problems.append(
            f"The sidecar {problem}, so it runs without its HTTP routes. Change STALLSCOPE_HOST or STALLSCOPE_PORT."
        )
    # uvicorn raises the signal again once it has stopped, which must leave us time to store what is pending.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    sidecar = start_sidecar(settings, attach=attach, is_autostarted=is_autostarted, problems=problems)
    if settings.on_hang != "report" and os.getpid() == 1:
        log.error("STALLSCOPE_ON_HANG cannot kill a vLLM outside this container's PID namespace. %s.", PRIVILEGES)
    try:
        if is_autostarted:
            threading.Thread(target=_end_after_vllm, args=(sidecar,), name="presence", daemon=True).start()
        else:
            threading.Thread(target=_hold_lock, args=(settings.dir,), name="presence", daemon=True).start()
        if listener:
            serve(sidecar, settings, listener)
        else:
            log.info("Watching %s without HTTP.", settings.dir)
            threading.Event().wait()
    finally:
        sidecar.stop()


def _hold_lock(journals: Path) -> None:
    """Holds the folder's lock, so that no probe starts another sidecar. The folder may be made, or made anew, later."""
    while True:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, lock := os.open(journals, os.O_RDONLY | os.O_DIRECTORY))
            fcntl.flock(lock, fcntl.LOCK_SH)
            while os.path.samestat(os.fstat(lock), journals.stat()):
                time.sleep(10)
        time.sleep(1)


def _step_aside() -> None:
    """An autostarted sidecar gives up a rank's pinned cores, and is the first to go when memory runs out."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _end_after_vllm(sidecar: Sidecar) -> None:
    last_seen = time.monotonic()
    while time.monotonic() - last_seen < _LINGER_SECONDS:
        time.sleep(1)
        last_seen = time.monotonic() if any(not found.has_ended_here for found in sidecar.deployments) else last_seen
    log.info("The last vLLM has exited, so this sidecar stops.")
    os.kill(os.getpid(), signal.SIGTERM)


def _page_url(settings: Settings) -> str:
    host = socket.gethostname() if settings.host in ("0.0.0.0", "::", "") else settings.host
    return (settings.page_url or f"http://{Address(host, settings.port)}").rstrip("/")


def listen(settings: Settings) -> socket.socket:
    """`::` stands for every address of both families, or of IPv4 alone where the kernel has no IPv6."""
    if settings.host == "::" and socket.has_dualstack_ipv6():
        return socket.create_server(("::", settings.port), family=socket.AF_INET6, dualstack_ipv6=True)
    host = "0.0.0.0" if settings.host == "::" else settings.host
    return socket.create_server((host, settings.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def serve(sidecar: Sidecar, settings: Settings, listener: socket.socket) -> None:
    """Runs until a stop signal if this is the main thread, and otherwise for ever."""
    address, page = Address(*listener.getsockname()[:2]), _page_url(settings)
    own_names = settings.host.lower(), urlsplit(page).hostname or ""
    access = Access(settings.token, ipaddress.ip_address(address.host).is_loopback, own_names)
    log.info("Watching %s; see http://%s/diagnose", settings.dir, address)  # autostart looks for this line
    if settings.make_token:
        log.info("The web page is at %s/#token=%s", page, settings.token)
    elif not settings.token and not access.is_on_loopback:
        log.warning(
            "The sidecar can be reached from other machines and has no STALLSCOPE_TOKEN, so only the metrics and the "
            "health routes answer. The web page, the diagnosis and peers need a token."
        )
    config = uvicorn.Config(
        create_app(sidecar, access, settings.page_url and page),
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
