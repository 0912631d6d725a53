"""A request of the step in which ranks diverged, failed or stalled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

SamplingParams = Mapping[str, bool | int | float | str]
"""Those in use, by vLLM's names. A list is given by its length, as in `num_stop`, and a grammar by its kind."""


@dataclass(frozen=True, kw_only=True)
class ScheduledRequest:
    """None stands for what the probe could not record."""

    id: str
    state: Literal["prefill", "decode", "unknown"]
    replica: int = 0
    step: int | None = None
    prompt_tokens: int | None = None
    computed_tokens: int | None = None
    """The tokens that were in the KV cache when the step began."""
    scheduled_tokens: int
    """The tokens that the step was to compute, with the drafts."""
    draft_tokens: int = 0
    is_new: bool = False
    """This was its first step, so any computed tokens came from the prefix cache."""
    sampling_params: SamplingParams | None = None
