"""`diagnose --pid` and `serve --attach`: a running vLLM that has no probe, judged by samples of its stacks."""

import time
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import psutil

from stallscope.model.blind_spots import Unseen
from stallscope.probeless import live, process_trees
from stallscope.probeless.conclusion import Assessable, Explanation
from stallscope.probeless.observations import Observations
from stallscope.rules import Assessment, Limits

ATTACH_PAUSE_SECONDS = 5.0
_SAMPLE_SECONDS = 5
_RATE, _GENTLE_RATE = 40, 20
_YOUNG_SECONDS = 30


def look_at(root: psutil.Process, limits: Limits, rate: int = _RATE) -> tuple[Observations, Explanation]:
    seconds = _seconds(limits)
    observations = live.observe(root, seconds, rate)
    return observations, Assessable(observations).explain(replace(limits, stall_seconds=seconds))


def _seconds(limits: Limits) -> int:
    return max(1, min(_SAMPLE_SECONDS, round(limits.stall_seconds)))


class _Suspected(NamedTuple):
    places: object
    since: float


class Attacher:
    """Samples each vLLM in our PID namespace that has no probe, one after another, with a pause between rounds."""

    def __init__(self, limits: Limits) -> None:
        self.assessments: list[Assessment] = []
        self._limits = replace(limits, stall_seconds=_seconds(limits))
        self._suspected: dict[str, _Suspected] = {}

    def sample(self, probed: Collection[int]) -> None:
        found, suspected = list[Assessment](), dict[str, _Suspected]()
        for root in process_trees.roots():
            members = process_trees.members(root)
            # One that has only just started may yet load its probe.
            is_young = len(members) < 2 and time.time() - root.create_time() < _YOUNG_SECONDS
            if is_young or any(member.pid in probed for member in members):
                continue
            run = f"{int(root.create_time() * 1000):013d}-{root.pid}-"
            (assessment, doubt, *_), now = self._look_at(root, run)
            if assessment.findings or doubt is Unseen.UNCONFIRMED:
                suspected[run] = now
            context = assessment.context
            if any(other.context.now.name == context.now.name for other in found):
                context = replace(context, now=replace(context.now, name=f"{context.now.name}-{len(found) + 1}"))
            found.append(replace(assessment, context=context))
        self.assessments, self._suspected = found, suspected

    def _look_at(self, root: psutil.Process, run: str) -> tuple[Explanation, _Suspected]:
        began, earlier = time.monotonic(), self._suspected.get(run)
        observed = Assessable(live.observe(root, _seconds(self._limits), _GENTLE_RATE))
        places = [(process.name, process.place) for process in observed.topology.processes]
        since = earlier.since if earlier and earlier.places == places else began
        unchanged = time.monotonic() - since
        found = observed.explain(self._limits, run=run, unchanged_seconds=unchanged, needs_second_round=earlier is None)
        return found, _Suspected(places, since)
