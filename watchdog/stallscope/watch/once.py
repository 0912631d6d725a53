"""One diagnosis of this node: from its running sidecars, or else straight from the journals."""

import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from stallscope import reports, rules
from stallscope.evidence.gather import gather, steps_at_fault
from stallscope.model.diagnosis import Diagnosis, merged
from stallscope.sources.folder import JournalFolder
from stallscope.watch import local_socket
from stallscope.watch.snapshot_reader import SnapshotReader

_BETWEEN_READINGS_SECONDS = 0.25


def diagnose(folder: Path, limits: rules.Limits, *, asks_sidecars: bool = True) -> Diagnosis:
    """A sidecar has watched for longer and has its peers' view, so its answer is the one that the alerts follow."""
    answers: list[Diagnosis] = []
    covered: set[str] = set()
    for answer in local_socket.ask_all(folder) if asks_sidecars else ():
        if new := [deployment for deployment in answer.deployments if deployment.run not in covered]:
            covered.update(deployment.run for deployment in new)
            answers += [answer] if len(new) == len(answer.deployments) else [answer.only(d.name) for d in new]
    own = from_journals(SnapshotReader(JournalFolder(folder), limits), leaves_out=covered)
    parts = [*answers, own] if own.deployments or not answers else answers
    return parts[0] if len(parts) == 1 else merged(parts)


def from_journals(reader: SnapshotReader, *, evidence: bool = True, leaves_out: Collection[str] = ()) -> Diagnosis:
    """`leaves_out` holds the `shared_run` of deployments that need no diagnosis."""
    reader.next()
    reader.sample_vitals()
    time.sleep(_BETWEEN_READINGS_SECONDS)
    reader.sample_vitals()
    assessments = []
    for context in (replace(each, is_one_shot=True) for each in reader.next() if each.now.shared_run not in leaves_out):
        assessment = rules.assess(context)
        if assessment.findings and evidence:
            found = gather(context.now, steps_at_fault(assessment.findings[0]), reader.notes(context.now))
            assessment = rules.assess(replace(context, evidence=found))
        assessments.append(assessment)
    snapshot = reader.snapshot
    problems = snapshot.problems or (() if assessments else (reader.no_probe(),))
    return reports.diagnosis(assessments, problems, snapshot.taken, snapshot.wall_offset)
