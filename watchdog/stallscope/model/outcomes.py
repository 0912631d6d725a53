"""What becomes of the requests that a process gets. Times are seconds on the reader's monotonic clock."""

from dataclasses import dataclass
from typing import Annotated

from stallscope_probe.journal.layout import RequestKind, Stage

__all__ = ["BlockedPool", "Outcomes", "RequestKind", "Stage", "UnansweredRequest"]


Moment = Annotated[float, "monotonic"]
"""A time on the monotonic clock, or 0 for never. Fields of this type are moved to our clock when a peer sends them."""


@dataclass(frozen=True)
class UnansweredRequest:
    """A request that makes no progress, or that had made none for a while when its client gave up."""

    kind: RequestKind
    stage: Stage
    arrived: Moment
    since: Moment
    """When it last made progress, or a request ahead of it in the same queue did."""
    given_up: Moment | None = None
    is_overtaken: bool = False
    """A later request of the same route and kind was answered before this one was given up."""
    route: str = ""
    streams: bool = False
    """Only an API server knows the route and this."""
    id: str = ""
    state: str = ""
    """Only an engine knows the id and this, which is vLLM's name for its state."""


@dataclass(frozen=True)
class BlockedPool:
    """A thread pool with no thread for another job, whose threads all stay at the jobs that they have."""

    thread: str
    since: Moment


@dataclass(frozen=True)
class Outcomes:
    """As an API server counts them at its outer edge, or an engine at its scheduler."""

    unanswered: tuple[UnansweredRequest, ...] = ()
    """A sample that includes the earliest and the latest, in the order of their arrival."""
    blocked_pool: BlockedPool | None = None
    answered_arrival: Moment = 0.0
    """When the latest request arrived that has been answered."""
    moving_arrival: Moment = 0.0
    """When the latest request arrived that is getting tokens now."""
    engines: int = 0
    """How many engines an API server sends requests to. It is 0 for an engine."""
    canaries: int = 0
    """How many canaries have reached an API server."""
    queue_moved_at: Moment = 0.0
    """When an engine last worked on a queue of requests, or was paused."""
    held_at: Moment = 0.0
    """When a step, an RPC or a hand-over last kept an engine from scheduling."""
