"""The sidecar's loop: read, judge, keep incidents, and answer the exporters."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from stallscope import known_bugs, rules
from stallscope.evidence.gather import Evidence, gather
from stallscope.incidents.ledger import Ledger
from stallscope.model.diagnosis import Diagnosis, Tally
from stallscope.model.finding import Status
from stallscope.model.snapshot import Deployment, Snapshot
from stallscope.watch import gpus, reports
from stallscope.watch.inquiry import Inquiry
from stallscope.watch.readings import Readings
from stallscope.watch.reports import Assessment

log = logging.getLogger("stallscope")

POLL_SECONDS = 0.2
_VITALS_SECONDS = 0.5
_STALE_SECONDS = 5.0
_FRESH_STACKS_SECONDS = 2.0
_KEEP_STOPPED_SECONDS = 10 * 60
_KEEP_CRASHED_SECONDS = 24 * 3600


class Sidecar:
    def __init__(self, readings: Readings, ledger: Ledger) -> None:
        self.incidents = ledger.store
        self._readings, self._ledger = readings, ledger
        self._state: tuple[Snapshot, list[Assessment]] = (readings.snapshot, [])
        self._inquiries: dict[str, Inquiry] = {}
        self._recorded: dict[str, object] = {}
        self._sources_up = {"py-spy": True, "psutil": True}
        self._fresh: tuple[float, dict[str, Evidence]] = (-_FRESH_STACKS_SECONDS, {})
        self._gpus = gpus.GpuSampler()
        self._fresh_lock = threading.Lock()
        self._poll_lock = threading.Lock()
        self._stopping = threading.Event()

    def start(self) -> None:
        self.poll()
        self._repeat(self.poll, POLL_SECONDS)
        self._repeat(self._readings.sample_vitals, _VITALS_SECONDS)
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

    def poll(self) -> None:
        with self._poll_lock:
            scenes = self._readings.next()
            snapshot = self._readings.snapshot
            self._ledger.close_restarted(snapshot.deployments)
            assessments = [self._assess(scene, snapshot) for scene in scenes]
            self._state = snapshot, assessments
            self._forget(assessments)

    @property
    def works(self) -> bool:
        return time.monotonic() - self._state[0].taken < _STALE_SECONDS

    def diagnosis(self, *, stacks: bool = False) -> Diagnosis:
        snapshot, assessments = self._state
        if stacks:
            fresh = self._fresh_stacks(assessments)
            assessments = [_with_stacks(each, fresh.get(each.scene.now.run)) for each in assessments]
        problems = snapshot.problems or (() if assessments else (self._readings.no_probe(),))
        if not self.works:
            problems = (*problems, "The sidecar's last reading is out of date. See its log, and restart it.")
        return reports.diagnosis(assessments, problems, snapshot.taken, snapshot.wall_offset)

    def tally(self) -> Tally:
        up = {"journals": self.works and not self._state[0].problems, "incidents": self.incidents.works}
        latest = self._gpus.latest
        by_process = {key: latest[uuid] for key, uuid in self._gpu_uuids().items() if uuid in latest}
        return Tally(dict(self._ledger.opened), {**up, **self._sources_up, **self._gpus.sources_up}, by_process)

    def _gpu_uuids(self) -> dict[tuple[str, str], str]:
        deployments = self._state[0].deployments
        return {(each.name, p.name): p.identity.gpu for each in deployments for p in each.core if p.identity.gpu}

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
        inquiry.follow(deployment, findings[0], status, self._readings.notes(deployment))
        assessment = Assessment(scene, findings, status, inquiry.evidence)
        self._sources_up = {**self._sources_up, **assessment.evidence.sources_up}
        gist = (status, assessment.evidence, [(f.incident, f.verdict, f.culprits, f.known_bug) for f in findings])
        if self._recorded.get(run) != gist:
            self._recorded[run] = gist
            self._ledger.record(deployment, reports.diagnosis([assessment], (), snapshot.taken, snapshot.wall_offset))
        return assessment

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

    def _fresh_stacks(self, assessments: list[Assessment]) -> dict[str, Evidence]:
        """However many ask at once, vLLM is read once in two seconds."""
        with self._fresh_lock:
            if time.monotonic() - self._fresh[0] > _FRESH_STACKS_SECONDS:
                deployments = [each.scene.now for each in assessments]
                found = {each.run: gather(each, None, self._readings.notes(each)) for each in deployments}
                self._fresh = time.monotonic(), found
                for evidence in found.values():
                    self._sources_up = {**self._sources_up, **evidence.sources_up}
            return self._fresh[1]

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


def _with_stacks(assessment: Assessment, fresh: Evidence | None) -> Assessment:
    """An incident keeps the scheduler output of the step at fault."""
    if fresh is None:
        return assessment
    if assessment.findings:
        fresh = replace(
            fresh, processes={n: replace(each, scheduler_output=None) for n, each in fresh.processes.items()}
        )
    return replace(assessment, evidence=fresh.over(assessment.evidence))


def _has_expired(deployment: Deployment, status: Status) -> bool:
    keep = _KEEP_CRASHED_SECONDS if status is Status.CRASHED else _KEEP_STOPPED_SECONDS
    return all(not p.alive and abs(deployment.taken - p.heartbeat) > keep for p in deployment.processes)
