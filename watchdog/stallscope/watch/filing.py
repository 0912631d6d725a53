"""Judges each deployment, and keeps its incident and evidence in step with what is found."""

import math
from collections.abc import Callable
from dataclasses import replace

from stallscope import known_bugs, rules
from stallscope.evidence.gather import Evidence, from_journals, steps_at_fault
from stallscope.incidents.findings import subject
from stallscope.incidents.ledger import Ledger
from stallscope.model.finding import Finding, Status
from stallscope.model.snapshot import Snapshot
from stallscope.watch import reports
from stallscope.watch.error_log import ErrorLog
from stallscope.watch.inquiry import Inquiry
from stallscope.watch.readings import Readings
from stallscope.watch.recovery import Terminator
from stallscope.watch.reports import Assessment

_SAMPLING_SECONDS = 3.0


class IncidentFiler:
    def __init__(
        self, readings: Readings, ledger: Ledger, terminator: Terminator | None, on_evidence: Callable[[], None]
    ) -> None:
        self._readings, self._ledger, self._terminator, self._on_evidence = readings, ledger, terminator, on_evidence
        self._inquiries: dict[str, Inquiry] = {}
        self._recorded: dict[str, object] = {}
        self._watched_since: dict[str, float] = {}
        self._filed: dict[str, str | None] = {}
        """The replaced runs that have been judged, each with its incident if it has one."""
        self._errors = ErrorLog()

    @property
    def is_gathering(self) -> bool:
        return any(inquiry.is_running for inquiry in list(self._inquiries.values()))

    def needs_journals(self, run: str) -> bool:
        """Whether what they hold has yet to reach the disk as an incident."""
        incident, inquiry = self._ledger.open_incident(run), self._inquiries.get(run)
        incident_id = incident.id if incident else self._filed.get(run)
        is_unsaved = incident_id is not None and not self._ledger.store.is_on_disk(incident_id)
        return is_unsaved or (inquiry is not None and inquiry.is_running)

    def assess(self, scene: rules.Scene, snapshot: Snapshot) -> Assessment:
        deployment, run = scene.now, scene.now.run
        found = self._find(scene, snapshot)
        findings = tuple(self._ledger.settle(deployment, found))
        status = rules.status_of(scene, findings)
        self._watched_since.setdefault(run, deployment.taken)
        if not findings:
            self._close_suspicion(scene)
            self._inquiries.pop(run, None)
            return Assessment(scene, findings, status, Evidence())

        incident = self._ledger.open_incident(run)
        if incident is None or run not in self._inquiries:
            self._inquiries[run] = Inquiry(self._on_evidence, incident)
        inquiry = self._inquiries[run]
        inquiry.follow(deployment, findings[0], status, self._readings.notes(deployment), self._readings.mesh.links)
        is_gathered, has_evidence = not inquiry.is_running, inquiry.has_evidence_for(findings[0])
        assessment = Assessment(
            scene, findings, status, inquiry.evidence, held=tuple(rules.held_by_proof(scene, found))
        )
        self._record(assessment, snapshot, has_evidence=has_evidence)
        if self._terminator:
            self._terminator.consider(assessment, has_evidence=is_gathered, neighbours=snapshot.deployments)
        return assessment

    def file_unprobed(self, assessment: Assessment, snapshot: Snapshot) -> Assessment:
        deployment = assessment.scene.now
        assessment = replace(assessment, findings=tuple(self._ledger.settle(deployment, assessment.findings)))
        if assessment.findings:
            self._record(assessment, snapshot)
        elif assessment.status is not Status.UNKNOWN:
            self._ledger.close(deployment.run, "the suspicion cleared")
        return assessment

    def file_replaced(self, snapshot: Snapshot) -> None:
        """A hang and the restart after it may both have come since the last reading, or while no sidecar ran."""
        filed = {each.run: self._filed[each.run] for each in snapshot.replaced if each.run in self._filed}
        for scene in (scene for scene in self._readings.replaced() if scene.now.run not in filed):
            run = scene.now.run
            try:
                found = self._find(scene, snapshot)
                if self._ledger.open_incident(run) or (found and not self._ledger.has_closed(run, found[0])):
                    self._record_from_journals(scene, found, snapshot)
            except Exception as error:
                self._errors.add(error, "The rules hit an error in a deployment that has ended. Please report this.")
            filed[run] = incident.id if (incident := self._ledger.open_incident(run)) else None
            self._ledger.close(run, "the deployment was started again")
        self._filed = filed

    def forget(self, assessments: list[Assessment]) -> None:
        runs = {each.scene.now.run for each in assessments}
        self._inquiries = {run: inquiry for run, inquiry in self._inquiries.items() if run in runs}
        self._recorded = {run: gist for run, gist in self._recorded.items() if run in runs}
        self._watched_since = {run: since for run, since in self._watched_since.items() if run in runs}

    def _find(self, scene: rules.Scene, snapshot: Snapshot) -> list[Finding]:
        """The rules' findings. If the deployment ended unseen, a stall before its end is recorded first."""
        deployment, run = scene.now, scene.now.run
        found = known_bugs.name(deployment, rules.findings_of(scene))
        if run not in self._watched_since and not deployment.is_alive and not self._ledger.open_incident(run):
            stalls = [
                each for each in rules.stall_before_the_end(scene, found) if not self._ledger.has_closed(run, each)
            ]
            self._record_from_journals(scene, stalls, snapshot)
        return found

    def _close_suspicion(self, scene: rules.Scene) -> None:
        deployment, run = scene.now, scene.now.run
        if not deployment.is_alive or scene.stopped_at < math.inf:
            self._ledger.close(run, "the deployment has ended")
            return
        # A sidecar that has only just started has yet to sample what a stored suspicion rests on.
        has_sampled = deployment.taken - self._watched_since[run] > scene.limits.stall_seconds + _SAMPLING_SECONDS
        if run in self._inquiries or has_sampled or self._ledger.has_moved_on(deployment):
            self._ledger.close(run, "the suspicion cleared")

    def _record_from_journals(self, scene: rules.Scene, found: list[Finding], snapshot: Snapshot) -> None:
        deployment = scene.now
        if findings := tuple(self._ledger.settle(deployment, found)):
            evidence = from_journals(deployment, steps_at_fault(findings[0]) or {}, self._readings.notes(deployment))
            if inquiry := self._inquiries.get(deployment.run):
                evidence = inquiry.evidence.over(evidence)
            self._record(Assessment(scene, findings, rules.status_of(scene, findings), evidence), snapshot)

    def _record(self, assessment: Assessment, snapshot: Snapshot, *, has_evidence: bool = True) -> None:
        deployment, findings = assessment.scene.now, assessment.findings
        gist = (
            assessment.status,
            assessment.evidence,
            has_evidence,
            [(each.incident, subject(each), each.culprits, each.known_bug) for each in findings],
            [process.name for process in deployment.processes if not process.alive],
        )
        if self._recorded.get(deployment.run) != gist:
            self._recorded[deployment.run] = gist
            diagnosis = reports.diagnosis([assessment], (), snapshot.taken, snapshot.wall_offset)
            self._ledger.record(deployment, diagnosis, has_evidence=has_evidence)
