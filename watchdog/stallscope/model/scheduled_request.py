"""A request of the step in which ranks diverged, failed or stalled."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

SamplingParams = Mapping[str, bool | int | float | str]
"""Those in use, by vLLM's names. A list is given by its length, as in `num_stop`, and a grammar by its kind."""

OPTION_NAMES = {
    "prompt": "prompt_tokens",
    "computed": "computed_tokens",
    "scheduled": "scheduled_tokens",
    "drafts": "draft_tokens",
    "new": "is_new",
    "replica": "replica",
}
"""The fields by their names in `stallscope drill --request`."""

_PLAIN_PAIR = re.compile(r"\w{1,30}=[\w.+-]{1,30}", re.ASCII)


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

    def as_option(self) -> str:
        """Its lengths and sampling parameters as the value of `stallscope drill --request`, without its id."""
        given = {name: value for name, field in OPTION_NAMES.items() if (value := getattr(self, field))}
        values = (given | dict(self.sampling_params or {})).items()
        pairs = (f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in values)
        return ",".join(pair for pair in pairs if _PLAIN_PAIR.fullmatch(pair))
