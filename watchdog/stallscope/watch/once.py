"""One diagnosis straight from the journals, with no sidecar."""

import time
from dataclasses import replace

from stallscope import reports, rules
from stallscope.evidence.gather import gather, steps_at_fault
from stallscope.model.diagnosis import Diagnosis
from stallscope.model.evidence import Evidence
from stallscope.watch.snapshot_reader import SnapshotReader

_BETWEEN_READINGS_SECONDS = 0.25


def diagnose(reader: SnapshotReader, *, evidence: bool = True) -> Diagnosis:
    reader.next()
    reader.sample_vitals()
    time.sleep(_BETWEEN_READINGS_SECONDS)
    reader.sample_vitals()
    assessments = []
    for context in (replace(each, is_glance=True) for each in reader.next()):
        judged, found = rules.assess(context), Evidence()
        if judged.findings and evidence:
            found = gather(context.now, steps_at_fault(judged.findings[0]), reader.notes(context.now))
        assessments.append(reports.assessment(context, judged, found))
    snapshot = reader.snapshot
    problems = snapshot.problems or (() if assessments else (reader.no_probe(),))
    return reports.diagnosis(assessments, problems, snapshot.taken, snapshot.wall_offset)
