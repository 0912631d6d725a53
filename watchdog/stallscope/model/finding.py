"""What the rules conclude."""

import enum
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from stallscope.model.snapshot import Frame


class _Word(str, enum.Enum):
    def __str__(self) -> str:
        return str(self.value)


class Verdict(_Word):
    COLLECTIVE_MISMATCH = "collective_mismatch"
    STEP_SKEW = "step_skew"
    DEADLOCK = "deadlock"
    RANK_FAILED = "rank_failed"
    RANK_STALLED = "rank_stalled"
    DEVICE_STALLED = "device_stalled"
    ENGINE_STALLED = "engine_stalled"
    STARTUP_STALLED = "startup_stalled"
    STRAGGLER = "straggler"


class Confidence(_Word):
    PROVED = "proved"
    SUSPECTED = "suspected"


class Status(_Word):
    """From the worst to the best."""

    CRASHED = "crashed"
    HUNG = "hung"
    DEGRADED = "degraded"
    UNKNOWN = "unknown"
    STARTING = "starting"
    HEALTHY = "healthy"


def worst(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=list(Status).index, default=Status.UNKNOWN)


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Without repeats, ranks first, and rank2 before rank10."""
    return tuple(sorted(set(names), key=_place_in_order))


@functools.lru_cache(4096)
def _place_in_order(name: str) -> tuple[bool, str]:
    return not name.startswith("rank"), re.sub(r"\d+", lambda number: number[0].zfill(9), name)


@dataclass(frozen=True)
class Side:
    """What some of a group's members did where the group parted."""

    processes: tuple[str, ...]
    operation: str | None
    """In words; None for members that never issued it."""
    kind: str | None = None
    call_site: tuple[Frame, ...] = ()
    step: int | None = None
    step_kind: str | None = None
    opens_step: bool = False
    draft_pass: int = 0
    previous_step_kind: str | None = None
    previous_draft_passes: int = 0
    previous_undrafted_length: int = 0
    """The longest request of the previous step, if that step skipped its drafter."""
    follows_empty_step: bool = False


@dataclass(frozen=True)
class Departure:
    """Where a culprit first left the path of earlier steps. Equal operations pair up silently after that."""

    change: str
    """`skipped`, `added` or `changed`."""
    kind: str
    number: int
    call_site: tuple[Frame, ...]
    step: int


UNNUMBERED = 0
"""In place of an operation's number, which a stack does not give."""


@dataclass(frozen=True)
class Divergence:
    group: str
    number: int
    sides: tuple[Side, ...]
    departure: Departure | None = None


@dataclass(frozen=True)
class KnownBug:
    title: str
    releases: str
    fix: str
    workaround: str
    patch_state: str | None


@dataclass(frozen=True)
class Finding:
    deployment: str
    verdict: Verdict
    confidence: Confidence
    summary: str
    culprits: tuple[str, ...]
    waiting: tuple[str, ...]
    known_bug: str | None = None
    advice: str = ""
    incident: str | None = None
    since: float | None = None
    """When the fault happened or the wait began, in seconds since the epoch. A death leaves no time."""
    divergence: Divergence | None = None
    known_bug_details: KnownBug | None = None
    outlived: bool = False
    """Of a proof: the ranks have all finished steps since, so it does not explain a later wait."""
