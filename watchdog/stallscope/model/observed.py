"""What the rules are told of a vLLM that has no probe, in place of counters and times."""

from dataclasses import dataclass
from typing import Any, Literal

Doing = Literal[
    "collective", "transfer", "device", "rendezvous", "awaits_rpc", "awaits_reply", "idle", "busy", "moving", "unknown"
]

EndingKind = Literal["raised", "died", "lost_peer", "timed_out", "sizes_differ", "follows"]
"""All but the first two are what happens to a process because of another."""


@dataclass(frozen=True, kw_only=True)
class Observed:
    """What logs and stacks show of one process."""

    doing: Doing = "unknown"
    group: str = ""
    """Of the collective that it is in."""
    activity: str = ""
    """`doing` in words, to follow "is"."""
    dumps: int = 0
    """How many dumps or samples of its stack there are."""
    ending: EndingKind | None = None
    timed_out_at_rendezvous: bool = False
    numbered_groups: frozenset[str] = frozenset()
    """The groups of which NCCL's watchdog or the Flight Recorder gave its operations, with their numbers."""
    stack: tuple[Any, ...] = ()
    """The frames of its last dump, or of its traceback."""


@dataclass(frozen=True, kw_only=True)
class ObservedPeriod:
    """What logs and stacks show of the whole deployment."""

    sampled_seconds: float | None = None
    """For how long it was sampled live. None for files, which do not say how long a stack stood still."""
    unchanged_seconds: float | None = None
    """When it is sampled round after round: for how long its stacks have been the same."""
    needs_second_round: bool = False
    """It was sampled so sparsely that a suspicion counts only once the next round shows one too."""
    waited_seconds: float = 0.0
    """The longest wait that the log itself reports."""
    has_start: bool = False
    has_gaps: bool = False
    has_served: bool = False
    is_starved: bool = False
    """Its last statistics show requests and no token, though it is neither asleep nor stopping."""
    unanswered_seconds: float = 0.0
    """For how long an engine that has served says that it waited for its workers."""
    starting_seconds: float = 0.0
    """The least time from NCCL's announcement in the log to the dumps."""
    has_exited: bool = False
    fails_requests: bool = False
    """Its last answer to a request was an error of the server's."""
    is_other_engine: bool = False
