"""The sidecar's threads, and its answers to the exporters. docs/contributing/architecture.md maps the threads."""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from stallscope import reports
from stallscope.evidence.gather import gather
from stallscope.incidents import outlet
from stallscope.incidents.tracker import IncidentTracker
from stallscope.model.blind_spots import Unseen
from stallscope.model.diagnosis import Diagnosis, Tally
from stallscope.model.evidence import Evidence
from stallscope.model.snapshot import Deployment
from stallscope.peers import discovery
from stallscope.peers.answers import PeerAnswers
from stallscope.peers.evidence import remote_evidence
from stallscope.peers.mesh import COMPARE_SECONDS
from stallscope.probeless.sampling import ATTACH_PAUSE_SECONDS, Attacher
from stallscope.rules import Assessment
from stallscope.settings import Settings, SettingsOf
from stallscope.sources.folder import JournalFolder
from stallscope.sources.reading import Reading
from stallscope.watch import gpus, local_socket
from stallscope.watch.error_log import ErrorLog
from stallscope.watch.loop import Loop
from stallscope.watch.snapshot_reader import SnapshotReader

POLL_SECONDS = 0.2
_VITALS_SECONDS = 0.5
_FLUSH_SECONDS = 0.5
_ANSWERS_APART_SECONDS = 0.01
_STALE_SECONDS = 5.0
_LAST_LOOK_SECONDS = 3.0
_LAST_WORD_SECONDS = 5.0
_OUTAGE_SECONDS = 3600
_CACHE_SECONDS = 2.0


class Sidecar:
    def __init__(
        self,
        settings: Settings,
        tracker: IncidentTracker,
        outlets: Sequence[outlet.Outlet] = (),
        *,
        settings_of: SettingsOf | None = None,
        supervisor: str | None = None,
        attach: bool = False,
    ) -> None:
        """Without `settings_of`, the sidecar's settings hold for every deployment."""
        own = settings_of or (lambda deployment: settings)
        peers = discovery.PeerDiscovery(discovery.parse(settings.peers), settings.token)
        reader = SnapshotReader(
            JournalFolder(settings.dir, supervisor), settings.limits, peers, lambda d: own(d).limits
        )
        self.incidents, self._outlets = tracker.store, outlets
        self._loop = Loop(reader, tracker, own, outlets, attaches=attach)
        self.terminator = self._loop.terminator
        self._turn = threading.Lock()
        """Held by the thread that runs the loop: its own, or the caller of `poll` and `stop`."""
        self.peers = PeerAnswers(reader.mesh, self._local_evidence, lambda: self._loop.view.reading)
        self._reader, self._attacher, self._gpus = reader, Attacher(settings.limits) if attach else None, reader.gpus
        self._local_cache, self._remote_cache = _EvidenceCache(), _EvidenceCache()
        self._answerer: local_socket.Answerer | None = None
        self._compared: Reading | None = None
        self._stopping = threading.Event()

    def start(self) -> None:
        self.poll()
        self._repeat("loop", self._poll_if_due, POLL_SECONDS, self._loop.inbox.wait)
        with contextlib.suppress(OSError):  # `diagnose` then reads the journals by itself
            self._answerer = local_socket.Answerer(
                self._reader.folder.path, lambda: self.diagnosis() if self.works else None
            )
            self._repeat("local", self._answerer.answer_next, _ANSWERS_APART_SECONDS)
        self._repeat("vitals", self._sample_vitals, _VITALS_SECONDS)
        if self._reader.mesh.discovery.is_configured:
            self._repeat("discovery", self._reader.mesh.discovery.update, POLL_SECONDS)
            self._repeat("comparison", self._compare_with_peers, COMPARE_SECONDS)
        if self._attacher:
            self._repeat("attach", self._attach, ATTACH_PAUSE_SECONDS)
        self._repeat("gpus", self._sample_gpus, gpus.TURN_SECONDS)
        self._repeat("store", self.incidents.flush, _FLUSH_SECONDS)
        for sender in self._outlets:
            self._repeat(sender.name, sender.deliver, _FLUSH_SECONDS)

    @property
    def deployments(self) -> Sequence[Deployment]:
        return self._loop.view.reading.snapshot.deployments

    def poll(self) -> None:
        with self._turn:
            self._loop.turn()

    def stop(self) -> None:
        """Looks one last time, and stores what that finds."""
        self._stopping.set()
        if self._answerer:
            self._answerer.close()
            self._answerer = None
        with self._turn:
            self._loop.turn()
            deadline = time.monotonic() + _LAST_LOOK_SECONDS
            while self._loop.is_gathering and time.monotonic() < deadline:
                time.sleep(0.05)
            self._loop.turn()
            self._loop.rescuer.withdraw_orders()
        self.incidents.flush()
        self._reader.mesh.discovery.close()
        outlet.flush(self._outlets, _LAST_WORD_SECONDS)

    def remove_stopped(self) -> None:
        """After `stop`, for a sidecar that ends with its vLLM. A run with an open incident keeps its journals."""
        deadline = time.monotonic() + _LAST_LOOK_SECONDS
        with self._turn:
            while not all(d.has_ended_here for d in self._loop.without_incident()) and time.monotonic() < deadline:
                time.sleep(0.05)  # a worker may outlive its server by a moment
                self._loop.turn()
            self.incidents.flush()
            self._loop.remove_stopped()

    @property
    def works(self) -> bool:
        return _is_fresh(self._loop.view.reading)

    def diagnosis(self, *, stacks: bool = False, with_peers: bool = True) -> Diagnosis:
        """Metrics and health checks need neither other nodes' processes nor who waits for whom."""
        view = self._loop.view
        assessments, snapshot = view.assessments, view.reading.snapshot
        is_fresh = _is_fresh(view.reading)
        if stacks:
            assessments = tuple(
                _with_stacks(each, self._fresh_stacks(each.context.now)) if each.activities is None else each
                for each in assessments
            )
        problems = view.problems or (() if assessments else (self._reader.no_probe(),))
        if not is_fresh:
            text = "The sidecar's last reading is out of date. See its log, and restart it."
            problems = (*problems, Unseen.SIDECAR_STUCK.says(text))
            assessments = tuple(assessment.out_of_date() for assessment in assessments)
        return reports.diagnosis(
            assessments,
            problems,
            snapshot.taken,
            snapshot.wall_offset,
            with_peers=with_peers,
            nothing_listens=snapshot.nothing_listens and not assessments and is_fresh,
        )

    def tally(self) -> Tally:
        view, latest = self._loop.view, self._gpus.latest
        deployments = view.reading.snapshot.deployments
        up = {
            "journals": _is_fresh(view.reading) and not view.reading.local.problems,
            "incidents": self.incidents.works,
        }
        if self._reader.mesh.discovery.is_configured:
            up["peers"] = not self._reader.mesh.problems
        uuids = {(d.name, process.name): process.identity.gpu or "" for d in deployments for process in d.local}
        by_process = {key: latest[uuid] for key, uuid in uuids.items() if uuid in latest}
        for sender in self._outlets:
            up |= sender.sources_up(deployment.name for deployment in deployments)
        up |= {**view.tally.sources_up, **self._gpus.sources_up}
        now, stored = time.time(), self.incidents.summaries()
        outages = tuple(i for i in stored if any(at > now - _OUTAGE_SECONDS for at in i.failed_starts.values()))
        long_ago = now - self._reader.limits.hang_seconds
        ongoing = tuple(i for i in view.tally.ongoing if i.stopped_serving or (i.down_since or now) <= long_ago)
        return replace(view.tally, sources_up=up, gpus=by_process, outages=outages, ongoing=ongoing)

    def _poll_if_due(self) -> None:
        with self._turn:
            self._loop.turn_if_due()

    def _sample_vitals(self) -> None:
        self._loop.inbox.put(self._reader.adopt_vitals, self._reader.vitals_of(self._loop.view.reading))

    def _sample_gpus(self) -> None:
        deployments = self._loop.view.reading.local.deployments
        self._gpus.sample([process for deployment in deployments for process in deployment.processes])

    def _compare_with_peers(self) -> None:
        reading, mesh = self._loop.view.reading, self._reader.mesh
        if reading is self._compared and not reading.alarmed and mesh.keeps_slow_pace:
            return
        self._compared = reading
        self._loop.inbox.put(mesh.adopt, mesh.comparison(reading.local.deployments, reading.rings, reading.alarmed))

    def _attach(self) -> None:
        if self._attacher:
            local = self._loop.view.reading.local
            self._attacher.sample({p.pid for each in local.deployments for p in each.processes if p.pid})
            self._loop.inbox.put(self._loop.adopt_attached, self._attacher.assessments)

    def _fresh_stacks(self, deployment: Deployment) -> Evidence:
        clients = self._reader.mesh.clients
        remote = self._remote_cache.get(deployment.run, lambda: remote_evidence(deployment, None, clients))
        return remote.over(self._local_evidence(deployment, None))

    def _local_evidence(self, deployment: Deployment, steps: Mapping[str, int | None] | None) -> Evidence:
        key, notes = (deployment.run, steps is None), self._loop.view.reading.notes(deployment)
        found = self._local_cache.get(key, lambda: gather(deployment, steps, notes))
        self._loop.inbox.put(self._loop.adopt_sources, found.sources_up)
        return found

    def _repeat(
        self, name: str, action: Callable[[], None], seconds: float, wait: Callable[[float], object] | None = None
    ) -> None:
        def run() -> None:
            errors = ErrorLog()
            while True:
                (wait or self._stopping.wait)(seconds)
                if self._stopping.is_set():
                    return
                try:
                    action()
                except Exception as error:
                    errors.add(error, "The sidecar hit an error and will keep trying. Please report this.")

        threading.Thread(target=run, name=name, daemon=True).start()


def _is_fresh(reading: Reading) -> bool:
    return time.monotonic() - reading.snapshot.taken < _STALE_SECONDS


def _with_stacks(assessment: Assessment, fresh: Evidence) -> Assessment:
    if assessment.findings:
        fresh = fresh.without_scheduler_outputs()
    return replace(assessment, context=replace(assessment.context, evidence=fresh.over(assessment.context.evidence)))


class _EvidenceCache:
    """Evidence on demand. However many ask at once, each deployment is read once in two seconds."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[Hashable, tuple[float, Evidence]] = {}

    def get(self, key: Hashable, collect: Callable[[], Evidence]) -> Evidence:
        with self._lock:
            now = time.monotonic()
            self._kept = {old: kept for old, kept in self._kept.items() if now - kept[0] < _CACHE_SECONDS}
            if key not in self._kept:
                found = collect()
                self._kept[key] = time.monotonic(), found
            return self._kept[key][1]
