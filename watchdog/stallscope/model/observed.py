"""What the rules are told of a process that has no probe, in place of counters and times."""

from typing import Any, Literal, NamedTuple

Doing = Literal[
    "collective", "transfer", "device", "rendezvous", "awaits_rpc", "awaits_reply", "idle", "busy", "moving", "unknown"
]


class Observed(NamedTuple):
    doing: Doing
    stack: tuple[Any, ...]
    """The frames of its last dump, or of its traceback."""
