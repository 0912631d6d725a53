"""Has each deployment assessed, and keeps its incident and evidence in step with what is found."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from stallscope import reports, rules
from stallscope.evidence.gather import from_journals, steps_at_fault
from stallscope.incidents.tracker import IncidentTracker
from stallscope.model.evidence import Evidence
from stallscope.model.finding import Status
from stallscope.model.snapshot import Snapshot
from stallscope.reports import Assessment
from stallscope.rules.earlier import subject
from stallscope.rules.post_mortem import stall_before_the_end
from stallscope.watch.error_log import ErrorLog
from stallscope.watch.evidence_collector import EvidenceCollector
from stallscope.watch.recovery import Terminator
from stallscope.watch.snapshot_reader import SnapshotReader

_SAMPLING_SECONDS = 3.0


class IncidentFiler:
    def __init__(
        self,
        reader: SnapshotReader,
        tracker: IncidentTracker,
        terminator: Terminator | None,
        on_evidence: Callable[[], None],
    ) -> None:
        self._reader, self._tracker, self._terminator, self._on_evidence = reader, tracker, terminator, on_evidence
        self._collectors: dict[str, EvidenceCollector] = {}
        self._recorded: dict[str, object] = {}
        self._watched_since: dict[str, float] = {}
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

    def file(self, context: rules.RuleContext, snapshot: Snapshot) -> Assessment:
        deployment, run = context.now, context.now.run
        if self._terminator:
            self._terminator.warn_of_restart(deployment)
        self._record_unseen_stall(context, snapshot)
        context = self._with_incident(context)
        judged = self._with_incident_id(context, rules.assess(context))
        findings, status = judged.findings, judged.status
        self._watched_since.setdefault(run, deployment.taken)
        if not findings:
            self._close_suspicion(context)
            self._collectors.pop(run, None)
            return reports.assessment(context, judged, Evidence())

        incident = self._tracker.open_incident(run)
        if incident is None or run not in self._collectors:
            self._collectors[run] = EvidenceCollector(self._on_evidence, incident)
        collector = self._collectors[run]
        collector.follow(deployment, findings[0], status, self._reader.notes(deployment), self._reader.mesh.clients)
        is_gathered, has_evidence = not collector.is_running, collector.has_evidence_for(findings[0])
        assessment = reports.assessment(context, judged, collector.evidence)
        self._record(assessment, snapshot, has_evidence=has_evidence)
        if self._terminator:
            self._terminator.consider(assessment, has_evidence=is_gathered, neighbours=snapshot.deployments)
        return assessment

    def file_unprobed(self, assessment: Assessment, snapshot: Snapshot) -> Assessment:
        deployment = assessment.context.now
        assessment = replace(assessment, findings=tuple(self._tracker.settle(deployment, assessment.findings)))
        if assessment.findings:
            self._record(assessment, snapshot)
        elif assessment.status is not Status.UNKNOWN:
            self._tracker.close(deployment.run, "the suspicion cleared")
        return assessment

    def file_replaced(self, snapshot: Snapshot) -> None:
        """A hang and the restart after it may both have come since the last reading, or while no sidecar ran."""
        filed = {each.run: self._filed[each.run] for each in snapshot.replaced if each.run in self._filed}
        for context in (context for context in self._reader.replaced() if context.now.run not in filed):
            run = context.now.run
            try:
                self._record_unseen_stall(context, snapshot)
                judged = rules.assess(self._with_incident(context))
                is_new = judged.findings and not self._tracker.has_closed(run, judged.findings[0])
                if is_new or self._tracker.open_incident(run):
                    self._record_from_journals(context, judged, snapshot)
            except Exception as error:
                self._errors.add(error, "The rules hit an error in a deployment that has ended. Please report this.")
            filed[run] = incident.id if (incident := self._tracker.open_incident(run)) else None
            self._tracker.close(run, "the deployment was started again")
        self._filed = filed

    def forget(self, assessments: Sequence[Assessment]) -> None:
        runs = {each.context.now.run for each in assessments}
        if self._terminator:
            self._terminator.forget_closed(self._tracker.store.in_use)
        self._collectors = {run: collector for run, collector in self._collectors.items() if run in runs}
        self._recorded = {run: gist for run, gist in self._recorded.items() if run in runs}
        self._watched_since = {run: since for run, since in self._watched_since.items() if run in runs}

    def _with_incident(self, context: rules.RuleContext) -> rules.RuleContext:
        recorded = self._tracker.recorded(context.now.run)
        return replace(context, recorded=recorded) if recorded.cause else context

    def _with_incident_id(self, context: rules.RuleContext, judged: rules.Judgement) -> rules.Judgement:
        return replace(judged, findings=tuple(self._tracker.keep(context.now, judged.carried)))

    def _record_unseen_stall(self, context: rules.RuleContext, snapshot: Snapshot) -> None:
        """For a deployment that is first seen dead."""
        deployment, run = context.now, context.now.run
        if run not in self._watched_since and not deployment.is_alive and not self._tracker.open_incident(run):
            stalls = [each for each in stall_before_the_end(context) if not self._tracker.has_closed(run, each)]
            self._record_from_journals(context, rules.judge(context, stalls), snapshot)

    def _close_suspicion(self, context: rules.RuleContext) -> None:
        deployment, run = context.now, context.now.run
        if not deployment.is_alive or context.stopped_at < math.inf:
            self._tracker.close(run, "the deployment has ended")
            return
        # A sidecar that has only just started has yet to sample what a stored suspicion rests on.
        has_sampled = deployment.taken - self._watched_since[run] > context.limits.stall_seconds + _SAMPLING_SECONDS
        if run in self._collectors or has_sampled or self._tracker.has_moved_on(deployment):
            self._tracker.close(run, "the suspicion cleared")

    def _record_from_journals(self, context: rules.RuleContext, judged: rules.Judgement, snapshot: Snapshot) -> None:
        deployment, judged = context.now, self._with_incident_id(context, judged)
        if findings := judged.findings:
            evidence = from_journals(deployment, steps_at_fault(findings[0]) or {}, self._reader.notes(deployment))
            if collector := self._collectors.get(deployment.run):
                evidence = collector.evidence.over(evidence)
            self._record(reports.assessment(context, judged, evidence), snapshot)

    def _record(self, assessment: Assessment, snapshot: Snapshot, *, has_evidence: bool = True) -> None:
        deployment, findings = assessment.context.now, assessment.findings
        gist = (
            assessment.status,
            assessment.evidence,
            assessment.context.canary and assessment.context.canary.result,
            has_evidence,
            [(each.incident, subject(each), each.culprits, each.known_bug) for each in findings],
            [process.name for process in deployment.processes if not process.alive],
        )
        if self._recorded.get(deployment.run) != gist:
            self._recorded[deployment.run] = gist
            diagnosis = reports.diagnosis([assessment], (), snapshot.taken, snapshot.wall_offset)
            self._tracker.record(deployment, diagnosis, has_evidence=has_evidence)
