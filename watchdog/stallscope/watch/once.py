"""One diagnosis of this node: from its running sidecars, or else straight from the journals."""

import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from stallscope import reports, rules
from stallscope.evidence.gather import gather
from stallscope.evidence.step_at_fault import of_divergence
from stallscope.incidents.store import IncidentStore
from stallscope.model.diagnosis import Diagnosis, Event, merged
from stallscope.model.snapshot import Deployment
from stallscope.rules.verdicts import stall_before_the_end
from stallscope.sources.folder import JournalFolder
from stallscope.watch import local_socket
from stallscope.watch.snapshot_reader import SnapshotReader

_BETWEEN_READINGS_SECONDS = 0.25


def diagnose(
    folder: Path, limits: rules.Limits, state_dir: Path | None = None, *, asks_sidecars: bool = True
) -> Diagnosis:
    """A sidecar has watched for longer and has its peers' view, so its answer is the one that the alerts follow.

    A sidecar may have ended with the vLLM that it killed. Its answer is then the incident that it left in `state_dir`.
    """
    answers: list[Diagnosis] = []
    covered: set[str] = set()
    for answer in local_socket.ask_all(folder) if asks_sidecars else ():
        if new := [deployment for deployment in answer.deployments if deployment.run not in covered]:
            covered.update(deployment.run for deployment in new)
            answers += [answer] if len(new) == len(answer.deployments) else [answer.only(d.name) for d in new]
    journals = JournalFolder(folder)
    for killed in (found for found in journals.read().deployments if found.was_terminated and not found.is_alive):
        if state_dir and killed.shared_run not in covered and (stored := _stored_diagnosis(killed, state_dir)):
            covered.add(killed.shared_run)
            answers.append(stored)
    own = from_journals(SnapshotReader(journals, limits), leaves_out=covered)
    parts = [*answers, own] if own.deployments or not answers else answers
    return parts[0] if len(parts) == 1 else merged(parts)


def _stored_diagnosis(killed: Deployment, state_dir: Path) -> Diagnosis | None:
    store = IncidentStore(state_dir / "incidents")
    listed = next((summary for summary in store.summaries() if killed.run in summary.runs), None)
    incident = store.get(listed.id) if listed else None
    if incident is None:
        return None
    stopped = (
        replace(report, phase="stopped", ready=False, succeeded=killed.succeeded)
        for report in incident.diagnosis.deployments
    )
    return replace(incident.with_events, deployments=tuple(stopped), ready=False)


def from_journals(reader: SnapshotReader, *, evidence: bool = True, leaves_out: Collection[str] = ()) -> Diagnosis:
    """`leaves_out` holds the `shared_run` of deployments that need no diagnosis."""
    reader.next()
    reader.sample_vitals()
    time.sleep(_BETWEEN_READINGS_SECONDS)
    reader.sample_vitals()
    assessments = []
    for context in (replace(each, is_one_shot=True) for each in reader.next() if each.now.shared_run not in leaves_out):
        assessment, causes = rules.assess(context), None
        if context.now.was_terminated and not assessment.findings:  # a stall leaves no proof, only its last waits
            causes = stall_before_the_end(context)
            assessment = rules.assess(context, causes)
        if assessment.findings and evidence:
            found = gather(context.now, of_divergence(assessment.findings[0]), reader.notes(context.now))
            assessment = rules.assess(replace(context, evidence=found), causes)
        assessments.append(assessment)
    snapshot = reader.snapshot
    problems = snapshot.problems or (() if assessments else (reader.no_probe(),))
    marks = (mark for found in assessments for process in found.context.now.local for mark in process.marks)
    kills = sorted(mark.at + snapshot.wall_offset for mark in marks if mark.by_sidecar)
    diagnosis = reports.diagnosis(assessments, problems, snapshot.taken, snapshot.wall_offset)
    return replace(diagnosis, events=tuple(Event(at, "terminating", detail="it was hung") for at in kills[:1]))
