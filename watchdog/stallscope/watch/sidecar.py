"""The sidecar's loop: read, judge, keep incidents, and answer the exporters."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from stallscope import known_bugs, rules
from stallscope.evidence.gather import Evidence, gather
from stallscope.incidents.ledger import Ledger
from stallscope.model.diagnosis import Diagnosis, Tally
from stallscope.model.finding import Confidence, Status
from stallscope.model.snapshot import Deployment, Snapshot
from stallscope.sources.peers.mesh import COMPARE_SECONDS
from stallscope.watch import gpus, reports
from stallscope.watch.fresh import Fresh
from stallscope.watch.inquiry import Inquiry
from stallscope.watch.peering import PeerDesk, remote_evidence
from stallscope.watch.readings import Readings, is_troubled
from stallscope.watch.recovery import Terminator
from stallscope.watch.reports import Assessment
from stallscope.watch.unprobed import ATTACH_PAUSE_SECONDS, Attacher

log = logging.getLogger("stallscope")

POLL_SECONDS = 0.2
_VITALS_SECONDS = 0.5
_STALE_SECONDS = 5.0
_SETTLED_SECONDS = 20.0
_KEEP_STOPPED_SECONDS = 10 * 60
_KEEP_CRASHED_SECONDS = 24 * 3600


class Sidecar:
    def __init__(
        self, readings: Readings, ledger: Ledger, *, terminates: bool = False, attacher: Attacher | None = None
    ) -> None:
        self._attacher = attacher
        self.incidents = ledger.store
        self.peers = PeerDesk(readings, self._local_evidence)
        self.terminator = Terminator(readings.folder, ledger) if terminates else None
        self._readings, self._ledger = readings, ledger
        self._state: tuple[Snapshot, list[Assessment]] = (readings.snapshot, [])
        self._inquiries: dict[str, Inquiry] = {}
        self._recorded: dict[str, object] = {}
        self._sources_up = {"py-spy": True, "psutil": True}
        self._fresh_here, self._fresh_abroad = Fresh(), Fresh()
        self._has_failed = False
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
        deadline = time.monotonic() + 3
        while any(each.is_running for each in self._inquiries.values()) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.poll()
        self.incidents.flush()
        self._readings.mesh.roster.close()

    def poll(self) -> None:
        with self._poll_lock:
            scenes = self._readings.next()
            snapshot = self._readings.snapshot
            attached = self._attacher.assessments if self._attacher else []
            self._ledger.close_restarted([*snapshot.deployments, *(each.scene.now for each in attached)])
            assessments, problems = [], snapshot.problems
            for scene in scenes:
                try:
                    assessments.append(self._assess(scene, snapshot))
                except Exception:  # what one deployment's journals or peers say must not hide the others
                    problems += (f"{scene.now.name} cannot be judged. See the sidecar's log.",)
                    if not self._has_failed:
                        log.exception("The rules hit an error in one deployment. Please report this.")
                    self._has_failed = True
            unprobed = [self._file_unprobed(each, snapshot) for each in attached]
            self._state = replace(snapshot, problems=problems), [*assessments, *unprobed]
            self._readings.alarmed = frozenset(each.scene.now.run for each in assessments if self._is_alarming(each))
            self._forget([*assessments, *unprobed])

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

    def _assess(self, scene: rules.Scene, snapshot: Snapshot) -> Assessment:
        deployment, run = scene.now, scene.now.run
        findings = tuple(self._ledger.settle(deployment, known_bugs.name(deployment, rules.findings_of(scene))))
        status = rules.status_of(scene, findings)
        if not findings:
            # A sidecar that has only just started has yet to sample what a stored suspicion rests on.
            if scene.before is not None:
                self._ledger.close(run, "the suspicion cleared")
            self._inquiries.pop(run, None)
            return Assessment(scene, findings, status, Evidence())

        if run not in self._inquiries:
            self._inquiries[run] = Inquiry(self._poll_unless_stopping, self._ledger.open_incident(run))
        inquiry = self._inquiries[run]
        inquiry.follow(deployment, findings[0], status, self._readings.notes(deployment), self._readings.mesh.links)
        assessment = Assessment(scene, findings, status, inquiry.evidence)
        self._sources_up = {**self._sources_up, **assessment.evidence.sources_up}
        self._record(assessment, snapshot)
        if self.terminator:
            self.terminator.consider(assessment, has_evidence=not inquiry.is_running)
        return assessment

    def _record(self, assessment: Assessment, snapshot: Snapshot) -> None:
        deployment, findings = assessment.scene.now, assessment.findings
        gist = (
            assessment.status,
            assessment.evidence,
            [(f.incident, f.verdict, f.culprits, f.known_bug) for f in findings],
        )
        if self._recorded.get(deployment.run) != gist:
            self._recorded[deployment.run] = gist
            self._ledger.record(deployment, reports.diagnosis([assessment], (), snapshot.taken, snapshot.wall_offset))

    def _attach(self) -> None:
        if self._attacher:
            self._attacher.sample({p.pid for each in self._state[0].deployments for p in each.local if p.pid})

    def _file_unprobed(self, assessment: Assessment, snapshot: Snapshot) -> Assessment:
        deployment = assessment.scene.now
        assessment = replace(assessment, findings=tuple(self._ledger.settle(deployment, assessment.findings)))
        if assessment.findings:
            self._record(assessment, snapshot)
        elif assessment.status is not Status.UNKNOWN:
            self._ledger.close(deployment.run, "the suspicion cleared")
        return assessment

    def _is_alarming(self, assessment: Assessment) -> bool:
        """An old proof needs no more readings."""
        if not self._readings.has_peers:
            return False
        if assessment.findings and assessment.findings[0].confidence is Confidence.PROVED:
            incident = self._ledger.open_incident(assessment.scene.now.run)
            return incident is not None and time.time() - incident.opened < _SETTLED_SECONDS
        return bool(assessment.findings) or is_troubled(assessment.scene.now)

    def _poll_unless_stopping(self) -> None:
        if not self._stopping.is_set():
            self.poll()

    def _forget(self, assessments: list[Assessment]) -> None:
        runs = {each.scene.now.run for each in assessments}
        self._inquiries = {run: inquiry for run, inquiry in self._inquiries.items() if run in runs}
        self._recorded = {run: gist for run, gist in self._recorded.items() if run in runs}
        expired = [
            p for each in assessments if _has_expired(each.scene.now, each.status) for p in each.scene.now.processes
        ]
        for process in (*self._readings.folder.replaced, *expired):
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
            failing = False
            while not self._stopping.wait(seconds):
                try:
                    action()
                    failing = False
                except Exception:
                    if not failing:
                        log.exception("The sidecar hit an error and will keep trying. Please report this.")
                    failing = True

        threading.Thread(target=run, name=action.__name__, daemon=True).start()


def _with_stacks(assessment: Assessment, fresh: Evidence) -> Assessment:
    if assessment.findings:
        fresh = fresh.without_scheduler_outputs()
    return replace(assessment, evidence=fresh.over(assessment.evidence))


def _has_expired(deployment: Deployment, status: Status) -> bool:
    keep = _KEEP_CRASHED_SECONDS if status is Status.CRASHED else _KEEP_STOPPED_SECONDS
    return all(not p.alive and abs(deployment.taken - p.heartbeat) > keep for p in deployment.local)
