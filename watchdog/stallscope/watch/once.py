"""One diagnosis straight from the journals, with no sidecar."""

import time

from stallscope import known_bugs, rules
from stallscope.evidence.gather import Evidence, gather, steps_at_fault
from stallscope.model.diagnosis import Diagnosis
from stallscope.watch import reports
from stallscope.watch.readings import Readings

_BETWEEN_READINGS_SECONDS = 0.25


def diagnose(readings: Readings, *, evidence: bool = True) -> Diagnosis:
    readings.next()
    readings.sample_vitals()
    time.sleep(_BETWEEN_READINGS_SECONDS)
    assessments = []
    for scene in readings.next():
        findings = known_bugs.name(scene.now, rules.findings_of(scene))
        found = Evidence()
        if findings and evidence:
            found = gather(scene.now, steps_at_fault(findings[0]), readings.notes(scene.now))
        assessments.append(reports.Assessment(scene, tuple(findings), rules.status_of(scene, findings), found))
    snapshot = readings.snapshot
    problems = snapshot.problems or (() if assessments else (readings.no_probe(),))
    return reports.diagnosis(assessments, problems, snapshot.taken, snapshot.wall_offset)
