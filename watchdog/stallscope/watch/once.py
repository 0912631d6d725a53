"""One diagnosis straight from the journals, with no sidecar."""

import time
from dataclasses import replace

from stallscope import reports, rules
from stallscope.evidence.gather import gather, steps_at_fault
from stallscope.model.diagnosis import Diagnosis
from stallscope.watch.snapshot_reader import SnapshotReader

_BETWEEN_READINGS_SECONDS = 0.25


def diagnose(reader: SnapshotReader, *, evidence: bool = True) -> Diagnosis:
    reader.next()
    reader.sample_vitals()
    time.sleep(_BETWEEN_READINGS_SECONDS)
    reader.sample_vitals()
    assessments = []
    for context in (replace(each, is_one_shot=True) for each in reader.next()):
        assessment = rules.assess(context)
        if assessment.findings and evidence:
            found = gather(context.now, steps_at_fault(assessment.findings[0]), reader.notes(context.now))
            assessment = rules.assess(replace(context, evidence=found))
        assessments.append(assessment)
    snapshot = reader.snapshot
    problems = snapshot.problems or (() if assessments else (reader.no_probe(),))
    return reports.diagnosis(assessments, problems, snapshot.taken, snapshot.wall_offset)
