"""A vLLM that has no probe, in the same reports as one that has."""

import time
from collections.abc import Collection
from dataclasses import replace

import psutil

from stallscope import rules
from stallscope.evidence.gather import Evidence
from stallscope.hindsight import live, places, telling
from stallscope.hindsight.conclusion import Conclusion, conclude
from stallscope.model.diagnosis import Diagnosis, ProcessEvidence
from stallscope.model.finding import Status, in_order
from stallscope.model.snapshot import Deployment, Identity, Process
from stallscope.model.testimony import Testimony
from stallscope.sources import process_trees
from stallscope.watch import reports
from stallscope.watch.reports import Assessment

ATTACH_PAUSE_SECONDS = 5.0
_SAMPLE_SECONDS = 5
_RATE, _GENTLE_RATE = 40, 20
_YOUNG_SECONDS = 30
_NO_PROBE = (
    "It has no probe, so only stacks are compared: nothing is proved, and a mismatch that does not hang is missed."
)


def assessment(conclusion: Conclusion, run: str = "", source: str = "dump") -> Assessment:
    """Without the groups and counters that were only made up for the rules."""
    whole, evidence, activities = conclusion.deployment, {}, {}
    for actor in conclusion.actors:
        sighting = actor.sighting
        dumped = places.main_thread(sighting.samples[-1]) if sighting.samples else None
        stack = dumped or (sighting.ending.stack if sighting.ending else None) or None
        origin = stack and (source if dumped else "traceback")
        evidence[actor.name] = ProcessEvidence(stack, origin or None, scheduler_output=sighting.scheduler_output)
        activities[actor.name] = f"is {telling.activity(actor).partition(', at ')[0]}"
    processes = [
        Process(each.name, replace(each.identity, key=run + each.name), each.alive, each.pid, each.phase)
        for each in (whole.by_name[name] for name in in_order(whole.by_name))
    ]
    deployment = Deployment(
        whole.name, tuple(processes or [Process("frontend0", Identity(run, ("frontend",)))]), time.monotonic()
    )
    found = Evidence(evidence, conclusion.blind_spots)
    return Assessment(rules.Scene(deployment), conclusion.findings, conclusion.status, found, activities)


def diagnosis(conclusion: Conclusion, source: str = "dump") -> Diagnosis:
    whole = reports.diagnosis([assessment(conclusion, source=source)], (), time.time(), 0)
    processes = whole.processes if conclusion.actors else ()
    return replace(whole, processes=processes, quotes=conclusion.quotes, next_steps=conclusion.next_steps)


def look_at(root: psutil.Process, limits: rules.Limits, rate: int = _RATE) -> tuple[Testimony, Conclusion]:
    seconds = max(1, min(_SAMPLE_SECONDS, round(limits.stall_seconds)))
    testimony = live.observe(root, seconds, rate)
    conclusion = conclude(testimony, replace(limits, stall_seconds=seconds))
    spots = (*conclusion.blind_spots, _NO_PROBE)
    if not conclusion.findings and (testimony.has_gaps or not any(actor.is_worker for actor in conclusion.actors)):
        unseen = () if testimony.has_gaps else ("No worker is in this process tree. Under Ray, give a worker's PID.",)
        return testimony, replace(conclusion, status=Status.UNKNOWN, blind_spots=(*unseen, *conclusion.blind_spots))
    return testimony, replace(conclusion, blind_spots=spots)


class Attacher:
    """Samples each vLLM in our PID namespace that has no probe, one after another, with a pause between rounds."""

    def __init__(self, limits: rules.Limits) -> None:
        self.assessments: list[Assessment] = []
        self.has_sampled = False
        self._limits = limits
        self._suspected: dict[str, tuple[object, float]] = {}

    def sample(self, probed: Collection[int]) -> None:
        found, suspected = list[Assessment](), dict[str, tuple[object, float]]()
        for root in process_trees.roots():
            members = process_trees.members(root)
            # One that has only just started may yet load its probe.
            is_young = len(members) < 2 and time.time() - root.create_time() < _YOUNG_SECONDS
            if is_young or any(member.pid in probed for member in members):
                continue
            run, began = f"{int(root.create_time() * 1000):013d}-{root.pid}-", time.monotonic()
            conclusion = look_at(root, self._limits, _GENTLE_RATE)[1]
            name = conclusion.deployment.name
            if any(each.scene.now.name == name for each in found):
                conclusion = replace(
                    conclusion, deployment=replace(conclusion.deployment, name=f"{name}-{len(found) + 1}")
                )
            if conclusion.findings:
                # At this gentle rate, only what two rounds show counts.
                gist = [(actor.name, actor.place) for actor in conclusion.actors]
                earlier, since = self._suspected.get(run, (None, began))
                suspected[run] = gist, since if earlier == gist else began
                is_hung = time.monotonic() - suspected[run][1] >= self._limits.hang_seconds
                conclusion = replace(conclusion, status=Status.HUNG if is_hung else Status.DEGRADED)
                if run not in self._suspected:
                    conclusion = replace(conclusion, findings=(), status=Status.UNKNOWN)
            found.append(assessment(conclusion, run, "py-spy"))
        self.assessments, self._suspected, self.has_sampled = found, suspected, True
