"""What a rule is given, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from stallscope.model.canary import Canary, CanaryKind
from stallscope.model.evidence import Evidence
from stallscope.model.finding import Finding
from stallscope.model.snapshot import Deployment, Process
from stallscope.rules import coverage, outlived, stops, waits
from stallscope.rules.activity import Activities, Activity
from stallscope.rules.divergence import Difference, first_difference
from stallscope.rules.open_incident import OpenIncident

HISTORY_SECONDS = 0.9
"""How long a proof that blames everyone waits for the earlier steps, which are read only once ranks stand still."""


@dataclass(frozen=True)
class Limits:
    stall_seconds: float = 5.0
    hang_seconds: float = 60.0


class Arrival(NamedTuple):
    """The member for which a group was waiting at one reading, if any."""

    taken: float
    group: str
    number: int
    late: str | None


@dataclass(frozen=True)
class RuleContext:
    now: Deployment
    before: Deployment | None = None
    """An earlier reading that ended before this one began."""
    limits: Limits = Limits()
    arrivals: tuple[Arrival, ...] = ()
    """The arrivals of the last two stall periods."""
    incident: OpenIncident = OpenIncident()  # noqa: RUF009
    evidence: Evidence = field(default_factory=Evidence)
    """What has been gathered for the open incident so far."""
    is_one_shot: bool = False
    """True if nothing has been watching, so that a process's vitals say only when their sampling began."""
    canary: Canary | None = None
    """The latest canary request that was sent during the current stall."""

    @cached_property
    def activities(self) -> Mapping[str, Activity]:
        return Activities(self.now, self.before, self.limits.stall_seconds, is_one_shot=self.is_one_shot)

    @cached_property
    def graph(self) -> waits.Graph:
        return waits.Graph(self.now, self.activities)

    @cached_property
    def stopped_at(self) -> float:
        return stops.deliberate_stop(self.now)

    @cached_property
    def may_lack_a_stop(self) -> bool:
        """Whether it has ended, and the mark of a deliberate stop may have been in a journal that is gone."""
        return not self.now.is_alive and coverage.lacks_journals(self.now)

    @cached_property
    def differences(self) -> Mapping[str, Difference]:
        found = {key: first_difference(members, self.stopped_at) for key, members in self.now.groups.items()}
        return {key: difference for key, difference in found.items() if difference}

    @cached_property
    def outlived(self) -> frozenset[str]:
        """The groups whose members have diverged, and have all finished steps since."""
        return frozenset(key for key, found in self.differences.items() if outlived.difference(found, self.activities))

    def age(self, since: float) -> float:
        return self.now.taken - since

    def quiet_for(self, process: Process) -> float:
        """For how long the process is known to have made no progress. One on another node may have moved since."""
        return (process.seen or self.now.taken) - process.progress


class Effect(NamedTuple):
    """What a finding means for serving. Status, readiness and recovery follow from this alone."""

    drains: bool
    """New requests would get no answer or a wrong one, so they should go elsewhere."""
    hangs: bool = False
    """The deployment is not expected to serve again by itself."""
    has_crashed: bool = False
    canary: CanaryKind | None = None
    """The kind of canary that takes the way on which requests are stuck. None if no canary can tell."""
    is_on_trial: bool = False
    """It was drained, and gets requests again only to show whether it serves. Its outage is not over."""
    gives_wrong_answers: bool = False


class Cause(NamedTuple):
    at: float
    """When it happened. For a stall, this is when the wait began."""
    finding: Finding
    effect: Effect
