"""A small request to vLLM, sent while a stall is suspected."""

from dataclasses import dataclass
from typing import Literal

CanaryKind = Literal["forward", "request", "stream", "chat", "chat stream"]
"""A canary runs one forward pass, or it is a real request: a completion or a chat, whole or streamed."""


@dataclass(frozen=True)
class Canary:
    result: Literal["answered", "unanswered", "refused"]
    """`refused` confirms nothing: vLLM turned it away, or could not be reached."""
    route: str
    sent: float
    """Seconds since the epoch."""
    seconds: float
    detail: str = ""
