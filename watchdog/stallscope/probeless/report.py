"""A vLLM that has no probe, in the same reports as one that has."""

import time
from dataclasses import replace

from stallscope import reports, rules
from stallscope.model.diagnosis import Diagnosis, ProcessEvidence
from stallscope.model.evidence import Evidence
from stallscope.model.finding import in_order
from stallscope.model.snapshot import Deployment, Process
from stallscope.probeless import messages
from stallscope.probeless.conclusion import Conclusion
from stallscope.reports import Assessment
from stallscope.vllm import frames


def assessment(conclusion: Conclusion, run: str = "", source: str = "dump") -> Assessment:
    """Without the groups and queues, which have no counts to report."""
    whole, evidence, activities = conclusion.deployment, {}, {}
    for process in conclusion.processes:
        sighting = process.sighting
        dumped = frames.main_thread(sighting.samples[-1]) if sighting.samples else None
        stack = dumped or (sighting.ending.stack if sighting.ending else None) or None
        origin = stack and (source if dumped else "traceback")
        evidence[process.name] = ProcessEvidence(stack, origin or None, scheduler_output=sighting.scheduler_output)
        activities[process.name] = f"is {messages.activity(process).partition(', at ')[0]}"
    processes = [
        Process(each.name, replace(each.identity, key=run + each.name), each.alive, each.pid, each.phase)
        for each in [whole.by_name[name] for name in in_order(whole.by_name)] or [conclusion.front_end]
    ]
    deployment = Deployment(whole.name, tuple(processes), time.monotonic())
    found = Evidence(evidence, conclusion.blind_spots)
    phase = None if whole.processes else conclusion.front_end.phase
    return Assessment(
        rules.RuleContext(deployment), conclusion.findings, conclusion.status, found, activities, phase=phase
    )


def diagnosis(conclusion: Conclusion, source: str = "dump") -> Diagnosis:
    whole = reports.diagnosis([assessment(conclusion, source=source)], (), time.time(), 0)
    processes = whole.processes if conclusion.processes else ()
    return replace(whole, processes=processes, quotes=conclusion.quotes, next_steps=conclusion.next_steps)
