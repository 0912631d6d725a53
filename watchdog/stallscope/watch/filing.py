"""Has each deployment assessed, and keeps its incident and evidence in step with what is found."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from stallscope import reports, rules
from stallscope.evidence.gather import from_journals
from stallscope.evidence.step_at_fault import of_divergence
from stallscope.incidents.tracker import IncidentTracker
from stallscope.model.evidence import Evidence
from stallscope.model.finding import Status
from stallscope.model.snapshot import Deployment, Snapshot
from stallscope.rules import Assessment, RuleContext, open_incident
from stallscope.rules.context import Cause
from stallscope.rules.verdicts import stall_before_the_end
from stallscope.watch.error_log import ErrorLog
from stallscope.watch.evidence_collector import EvidenceCollector
from stallscope.watch.recovery import Terminator
from stallscope.watch.snapshot_reader import SnapshotReader

_SAMPLING_SECONDS = 3.0


class IncidentFiler:
    def __init__(
        self, reader: SnapshotReader, tracker: IncidentTracker, terminator: Terminator, on_evidence: Callable[[], None]
    ) -> None:
        self._reader, self._tracker, self._terminator, self._on_evidence = reader, tracker, terminator, on_evidence
        self._collectors: dict[str, EvidenceCollector] = {}
        self._recorded: dict[str, object] = {}
        self._watched_since: dict[str, float] = {}
        self._moved_on: set[str] = set()
        """The runs in which a finding has cleared. The incident of a stalled start stays open past that."""
        self._filed: dict[str, str | None] = {}
        """The replaced runs that have been judged, each with its incident if it has one."""
        self._errors = ErrorLog()

    @property
    def is_gathering(self) -> bool:
        return any(collector.is_running for collector in self._collectors.values())

    def needs_journals(self, run: str) -> bool:
        """Whether what they hold has yet to reach the disk as an incident."""
        incident, collector = self._tracker.open_incident(run), self._collectors.get(run)
        incident_id = incident.id if incident else self._filed.get(run)
        is_unsaved = incident_id is not None and not self._tracker.store.is_on_disk(incident_id)
        return is_unsaved or (collector is not None and collector.is_running)

    def file(self, context: RuleContext, snapshot: Snapshot) -> Assessment:
        deployment, run = context.now, context.now.run
        self._terminator.warn_of_obstacles(deployment)
        self._record_unseen_stall(context, snapshot)
        self._watched_since.setdefault(run, deployment.taken)
        self._close_for_retired_replicas(context, snapshot)
        collector, before = self._collectors.get(run), self._tracker.open_incident(run)
        collected, is_gathered = (collector.collected, not collector.is_running) if collector else (None, False)
        assessment = self._assess(context, collected.evidence if collected else Evidence())
        incident = self._tracker.open_incident(run)
        if not assessment.findings:
            self._close_suspicion(assessment)
            if self._collectors.pop(run, None):
                self._moved_on.add(run)
            return assessment

        if collector is None or collected is None or incident is None or before is None or incident.id != before.id:
            # What was gathered for another incident, an earlier start or an earlier stall says nothing of this one.
            resumed = incident if incident and not incident.restarts and run not in self._moved_on else None
            collector = self._collectors[run] = EvidenceCollector(self._on_evidence, resumed)
            collected, is_gathered = collector.collected, False
            assessment = self._assess(context, collected.evidence)
        cause, notes = assessment.findings[0], self._reader.notes(deployment)
        status = Status.HUNG if assessment.rescue.keeps_others and assessment.rescue.doomed else assessment.status
        collector.follow(deployment, cause, status, notes, self._reader.mesh.clients)
        self._record(assessment, snapshot, has_evidence=collected.is_for(cause))
        is_gathered = is_gathered and not collector.is_running
        self._terminator.consider(assessment, has_evidence=is_gathered, neighbours=snapshot.deployments)
        return assessment

    def file_unprobed(self, assessment: Assessment, snapshot: Snapshot) -> Assessment:
        deployment = assessment.context.now
        joined = open_incident.join(self._tracker.remembered(deployment.run), deployment, assessment.findings)
        findings = tuple(remembered.finding for remembered in joined.findings)
        assessment = self._tracker.follow(replace(assessment, findings=findings, joined=joined))
        if assessment.findings:
            self._record(assessment, snapshot)
        elif assessment.status is not Status.UNKNOWN:
            self._close_if_it_serves(assessment)
        return assessment

    def file_replaced(self, snapshot: Snapshot, is_gone: Callable[[str], bool]) -> None:
        """A hang and the restart after it may both have come since the last reading, or while no sidecar ran."""
        filed = {old.run: self._filed[old.run] for old in snapshot.replaced if old.run in self._filed}
        for context in (context for context in self._reader.replaced() if context.now.run not in filed):
            run = context.now.run
            try:
                self._tracker.hand_over_outage(context.now, is_gone)
                self._record_unseen_stall(context, snapshot)
                findings = rules.assess(context).findings
                if (findings and not self._tracker.has_covered(run, findings[0])) or self._tracker.open_incident(run):
                    self._record_from_journals(context, snapshot)
            except Exception as error:
                self._errors.add(
                    error,
                    "stallscope hit an internal error while it diagnosed a deployment that has exited. Please report "
                    "this.",
                )
            filed[run] = incident.id if (incident := self._tracker.open_incident(run)) else None
            self._note_if_it_has_served(context.now)
            self._tracker.close(run, "the deployment was restarted")
        self._filed = filed

    def forget(self, assessments: Sequence[Assessment]) -> None:
        runs = {assessment.context.now.run for assessment in assessments}
        self._collectors = {run: collector for run, collector in self._collectors.items() if run in runs}
        self._recorded = {run: gist for run, gist in self._recorded.items() if run in runs}
        self._moved_on &= runs
        self._watched_since = {run: since for run, since in self._watched_since.items() if run in runs}

    def _assess(self, context: RuleContext, evidence: Evidence, causes: Sequence[Cause] | None = None) -> Assessment:
        context = replace(context, incident=self._tracker.remembered(context.now.run), evidence=evidence)
        return self._tracker.follow(rules.assess(context, causes))

    def _record_unseen_stall(self, context: RuleContext, snapshot: Snapshot) -> None:
        """Records the stall, if any, that preceded the end of a deployment that is first seen dead."""
        deployment, run = context.now, context.now.run
        if run not in self._watched_since and not deployment.is_alive and not self._tracker.remembered(run).cause:
            stalls = [c for c in stall_before_the_end(context) if not self._tracker.has_covered(run, c.finding)]
            self._record_from_journals(context, snapshot, stalls)

    def _close_for_retired_replicas(self, context: RuleContext, snapshot: Snapshot) -> None:
        """Once rescue has removed a replica, its incident is complete, and the others are judged without its proofs."""
        deployment, remembered = context.now, self._tracker.remembered(context.now.run)
        findings = (known.finding for known in (remembered.cause, *remembered.proofs) if known)
        named = {name for finding in findings for name in (*finding.culprits, *finding.waiting)}
        if any(process.name in named for process in deployment.retired):
            before = replace(deployment, processes=(*deployment.processes, *deployment.retired), retired=())
            self._record_from_journals(replace(context, now=before), snapshot)
            self._tracker.set_down(deployment.run, False)
            self._tracker.close(deployment.run, "the replica is gone, and the others serve on")
            self._collectors.pop(deployment.run, None)
            self._moved_on.add(deployment.run)

    def _close_suspicion(self, assessment: Assessment) -> None:
        context, deployment, run = assessment.context, assessment.context.now, assessment.context.now.run
        if not deployment.is_alive or context.stopped_at < math.inf:
            self._note_if_it_has_served(deployment)
            self._tracker.close(run, "the deployment has exited")
            return
        # A sidecar that has only just started has yet to sample what a stored suspicion rests on.
        has_sampled = deployment.taken - self._watched_since[run] > context.limits.stall_seconds + _SAMPLING_SECONDS
        cause = context.incident.cause
        if run in self._collectors or has_sampled or cause is None or cause.is_left_behind(deployment):
            self._close_if_it_serves(assessment)

    def _note_if_it_has_served(self, ended: Deployment) -> None:
        """A restart may serve and be stopped between two readings, or while no sidecar runs."""
        had_no_fault = self._tracker.remembered(ended.run).cause is None
        if ended.is_port_taken or (had_no_fault and any(process.real_steps for process in ended.core)):
            self._tracker.set_down(ended.run, False)

    def _close_if_it_serves(self, assessment: Assessment) -> None:
        run = assessment.context.now.run
        incident = self._tracker.open_incident(run)
        if assessment.state.is_ready:
            self._tracker.set_down(run, False)
        self._tracker.close(
            run, "the deployment serves again" if incident and incident.restarts else "the suspected stall cleared"
        )

    def _record_from_journals(
        self, context: RuleContext, snapshot: Snapshot, causes: Sequence[Cause] | None = None
    ) -> None:
        deployment = context.now
        if findings := self._assess(context, Evidence(), causes).findings:
            evidence = from_journals(deployment, of_divergence(findings[0]), self._reader.notes(deployment))
            if collector := self._collectors.get(deployment.run):
                evidence = collector.collected.evidence.over(evidence)
            self._record(self._assess(context, evidence, causes), snapshot)

    def _record(self, assessment: Assessment, snapshot: Snapshot, *, has_evidence: bool = True) -> None:
        context, deployment = assessment.context, assessment.context.now
        gist = (
            assessment.status,
            context.evidence,
            context.canary and context.canary.result,
            has_evidence,
            [(found.incident, found.subject, found.culprits, found.known_bug) for found in assessment.findings],
            [process.name for process in deployment.processes if not process.alive],
        )
        if self._recorded.get(deployment.run) != gist:
            self._recorded[deployment.run] = gist
            diagnosis = reports.diagnosis([assessment], (), snapshot.taken, snapshot.wall_offset)
            self._tracker.record(deployment, diagnosis, has_evidence=has_evidence)
        serves = assessment.state.is_ready and not assessment.state.is_down and deployment.is_alive
        if serves or _is_served_by_another(deployment, snapshot):
            self._tracker.set_down(deployment.run, False)
        elif assessment.state.is_down:
            self._tracker.set_down(deployment.run, True)


def _is_served_by_another(ended: Deployment, snapshot: Snapshot) -> bool:
    """Whether a deployment with another name has taken its place, such as one for another model on the same port."""
    serving = (other for other in snapshot.deployments if other.is_alive and not other.is_starting)
    others = (other for other in serving if other.name == ended.replaced_by or other.ports & ended.ports)
    return ended.is_port_taken or (not ended.is_alive and any(other.name != ended.name for other in others))
