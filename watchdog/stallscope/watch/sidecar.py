"""The sidecar's loop: read, judge, keep incidents, and answer the exporters."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from stallscope.evidence.gather import Evidence, gather
from stallscope.incidents.findings import is_proof
from stallscope.incidents.ledger import Ledger
from stallscope.model.diagnosis import Diagnosis, Tally
from stallscope.model.snapshot import Deployment, Snapshot
from stallscope.sources.peers.mesh import COMPARE_SECONDS
from stallscope.watch import gpus, reports, retention
from stallscope.watch.error_log import ErrorLog
from stallscope.watch.filing import IncidentFiler
from stallscope.watch.fresh import Fresh
from stallscope.watch.peering import PeerDesk, remote_evidence
from stallscope.watch.readings import Readings, is_troubled
from stallscope.watch.recovery import MAX_PER_HOUR, Terminator
from stallscope.watch.reports import Assessment
from stallscope.watch.unprobed import ATTACH_PAUSE_SECONDS, Attacher

POLL_SECONDS = 0.2
_VITALS_SECONDS = 0.5
_STALE_SECONDS = 5.0
_SETTLED_SECONDS = 20.0
_LAST_LOOK_SECONDS = 3.0


class Sidecar:
    def __init__(
        self,
        readings: Readings,
        ledger: Ledger,
        *,
        terminates: bool = False,
        attacher: Attacher | None = None,
        kills_per_hour: int = MAX_PER_HOUR,
    ) -> None:
        self._attacher = attacher
        self.incidents = ledger.store
        self.peers = PeerDesk(readings, self._local_evidence)
        self.terminator = Terminator(readings.folder, ledger, kills_per_hour) if terminates else None
        self._readings, self._ledger = readings, ledger
        self._state: tuple[Snapshot, list[Assessment]] = (readings.snapshot, [])
        self._filer = IncidentFiler(readings, ledger, self.terminator, self._poll_unless_stopping)
        self._sources_up = {"py-spy": True, "psutil": True}
        self._fresh_here, self._fresh_abroad = Fresh(), Fresh()
        self._errors = ErrorLog()
        self._gpus = gpus.GpuSampler()
        self._poll_lock = threading.Lock()
        self._stopping = threading.Event()

    def start(self) -> None:
        self.poll()
        self._repeat(self.poll, POLL_SECONDS)
        self._repeat(self._readings.sample_vitals, _VITALS_SECONDS)
        if self._readings.mesh.roster.is_configured:
            self._repeat(self._readings.mesh.roster.update, POLL_SECONDS)
            self._repeat(self._readings.compare_with_peers, COMPARE_SECONDS)
        if self._attacher:
            self._repeat(self._attach, ATTACH_PAUSE_SECONDS)
        self._repeat(self._sample_gpus, gpus.SAMPLE_SECONDS)
        self._repeat(self.incidents.flush, _VITALS_SECONDS)

    def stop(self) -> None:
        """Looks one last time, and stores what that finds."""
        self._stopping.set()
        self.poll()
        deadline = time.monotonic() + _LAST_LOOK_SECONDS
        while self._filer.is_gathering and time.monotonic() < deadline:
            time.sleep(0.05)
        self.poll()
        self.incidents.flush()
        self._readings.mesh.roster.close()

    def remove_stopped(self) -> None:
        """After `stop`, for a sidecar that ends with its vLLM. A run with an open incident keeps its journals."""
        deadline = time.monotonic() + _LAST_LOOK_SECONDS
        while not all(map(retention.has_ended, self._without_incident())) and time.monotonic() < deadline:
            time.sleep(0.05)  # a worker may outlive its server by a moment
            self.poll()
        self.incidents.flush()
        for deployment in (*self._state[0].replaced, *self._without_incident()):
            self._remove(deployment)

    def poll(self) -> None:
        with self._poll_lock:
            scenes = self._readings.next()
            snapshot = self._readings.snapshot
            attached = self._attacher.assessments if self._attacher else []
            self._filer.file_replaced(snapshot)
            self._ledger.close_absent([*snapshot.deployments, *(each.scene.now for each in attached)], self._may_hide)
            assessments, problems = [], snapshot.problems
            for scene in scenes:
                try:
                    assessments.append(self._filer.assess(scene, snapshot))
                    self._sources_up = {**self._sources_up, **assessments[-1].evidence.sources_up}
                except Exception as error:  # what one deployment's journals or peers say must not hide the others
                    problems += (f"{scene.now.name} cannot be judged. See the sidecar's log.",)
                    self._errors.add(error, "The rules hit an error in one deployment. Please report this.")
            unprobed = [self._filer.file_unprobed(each, snapshot) for each in attached]
            self._state = replace(snapshot, problems=problems), [*assessments, *unprobed]
            self._readings.alarmed = frozenset(each.scene.now.run for each in assessments if self._is_alarming(each))
            self._filer.forget([*assessments, *unprobed])
            self._remove_expired(assessments, snapshot)

    @property
    def works(self) -> bool:
        return time.monotonic() - self._state[0].taken < _STALE_SECONDS

    def diagnosis(self, *, stacks: bool = False) -> Diagnosis:
        snapshot, assessments = self._state
        if stacks:
            assessments = [
                _with_stacks(each, self._fresh_stacks(each.scene.now)) if each.activities is None else each
                for each in assessments
            ]
        problems = snapshot.problems or (() if assessments else (self._readings.no_probe(),))
        if not self.works:
            problems = (*problems, "The sidecar's last reading is out of date. See its log, and restart it.")
        return reports.diagnosis(assessments, problems, snapshot.taken, snapshot.wall_offset)

    def tally(self) -> Tally:
        up = {"journals": self.works and not self._readings.local.problems, "incidents": self.incidents.works}
        if self._readings.mesh.roster.is_configured:
            up["peers"] = not self._readings.mesh.problems
        latest = self._gpus.latest
        by_process = {key: latest[uuid] for key, uuid in self._gpu_uuids().items() if uuid in latest}
        return Tally(dict(self._ledger.opened), {**up, **self._sources_up, **self._gpus.sources_up}, by_process)

    def _gpu_uuids(self) -> dict[tuple[str, str], str]:
        deployments = self._state[0].deployments
        return {(each.name, p.name): p.identity.gpu for each in deployments for p in each.local if p.identity.gpu}

    def _sample_gpus(self) -> None:
        self._gpus.sample(self._gpu_uuids().values())

    def _may_hide(self, run: str) -> bool:
        return self._readings.folder.may_hide(run) or (self._attacher is not None and not self._attacher.has_sampled)

    def _attach(self) -> None:
        if self._attacher:
            self._attacher.sample({p.pid for each in self._state[0].deployments for p in each.local if p.pid})

    def _is_alarming(self, assessment: Assessment) -> bool:
        """An old proof needs no more readings, unless the ranks have outlived it and may stall anew."""
        if not self._readings.has_peers:
            return False
        present = [finding for finding in assessment.findings if not finding.outlived]
        if any(map(is_proof, assessment.findings)):
            incident = self._ledger.open_incident(assessment.scene.now.run)
            changed = max(event.time for event in incident.events) if incident and incident.events else 0.0
            if abs(time.time() - changed) < _SETTLED_SECONDS:
                return True
        return not any(map(is_proof, present)) and (bool(present) or is_troubled(assessment.scene.now))

    def _poll_unless_stopping(self) -> None:
        if not self._stopping.is_set():
            self.poll()

    def _remove_expired(self, assessments: list[Assessment], snapshot: Snapshot) -> None:
        ended = [each for each in assessments if retention.has_ended(each.scene.now)]
        if ended and not self._readings.folder.lacks_room:
            ended = [each for each in ended if retention.has_expired(each.scene.now, each.status, snapshot.deployments)]
        for deployment in (*snapshot.replaced, *(each.scene.now for each in ended)):
            self._remove(deployment)

    def _without_incident(self) -> list[Deployment]:
        return [each for each in self._state[0].deployments if not self._ledger.open_incident(each.run)]

    def _remove(self, deployment: Deployment) -> None:
        """A run's journals go together, since some of them alone would tell another story."""
        if retention.has_ended(deployment) and not self._filer.needs_journals(deployment.run):
            for process in deployment.local:
                self._readings.folder.remove(process)

    def _fresh_stacks(self, deployment: Deployment) -> Evidence:
        links = self._readings.mesh.links
        abroad = self._fresh_abroad.get(deployment.run, lambda: remote_evidence(deployment, None, links))
        return abroad.over(self._local_evidence(deployment, None))

    def _local_evidence(self, deployment: Deployment, steps: Mapping[str, int | None] | None) -> Evidence:
        key, notes = (deployment.run, steps is None), self._readings.notes(deployment)
        found = self._fresh_here.get(key, lambda: gather(deployment, steps, notes))
        self._sources_up = {**self._sources_up, **found.sources_up}
        return found

    def _repeat(self, action: Callable[[], None], seconds: float) -> None:
        def run() -> None:
            while not self._stopping.wait(seconds):
                try:
                    action()
                except Exception as error:
                    self._errors.add(error, "The sidecar hit an error and will keep trying. Please report this.")

        threading.Thread(target=run, name=action.__name__, daemon=True).start()


def _with_stacks(assessment: Assessment, fresh: Evidence) -> Assessment:
    if assessment.findings:
        fresh = fresh.without_scheduler_outputs()
    return replace(assessment, evidence=fresh.over(assessment.evidence))
