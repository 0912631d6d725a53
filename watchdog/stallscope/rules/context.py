"""What a rule is given, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from stallscope.model.canary import Canary
from stallscope.model.finding import Finding
from stallscope.model.observed import ObservedPeriod
from stallscope.model.snapshot import Deployment, Process
from stallscope.rules import outlived, stops, waits
from stallscope.rules.divergence import Difference, first_difference
from stallscope.rules.earlier import Recorded

HISTORY_SECONDS = 0.9
"""How long a proof that blames everyone waits for the earlier steps, which are read only once ranks stand still."""


@dataclass(frozen=True)
class Limits:
    stall_seconds: float = 5.0
    hang_seconds: float = 60.0


class Arrival(NamedTuple):
    """One reading's answer to: for whom is this group waiting?"""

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
    """From the readings of the last two stall periods."""
    recorded: Recorded = Recorded()  # noqa: RUF009
    period: ObservedPeriod | None = None
    """Only for a deployment without the probe."""
    is_glance: bool = False
    """Nobody has been watching, so a process's vitals say only when this look at it began."""
    canary: Canary | None = None
    """The last of the stall that is suspected now."""

    @cached_property
    def graph(self) -> waits.Graph:
        return waits.Graph(self.now)

    @cached_property
    def stopped_at(self) -> float:
        return stops.deliberate_stop(self.now)

    @cached_property
    def differences(self) -> Mapping[str, Difference]:
        found = {key: first_difference(members, self.stopped_at) for key, members in self.now.groups.items()}
        return {key: difference for key, difference in found.items() if difference}

    @cached_property
    def outlived(self) -> frozenset[str]:
        """The groups whose members have diverged, and have all finished steps since."""
        return frozenset(key for key, difference in self.differences.items() if outlived.difference(difference))

    def age(self, since: float) -> float:
        return self.now.taken - since

    def quiet_for(self, process: Process) -> float:
        """As far as is known: a process on another node may have moved since it was read."""
        return (process.seen or self.now.taken) - process.progress


class Cause(NamedTuple):
    at: float
    """When it happened; for a stall, when the wait began."""
    finding: Finding

    def outlived_if(self, condition: bool) -> "Cause":
        return self._replace(finding=replace(self.finding, outlived=True)) if condition else self
