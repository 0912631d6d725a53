"""What a drill sends, and what it needs of whatever it sends to."""

import random
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

Prompt = tuple[int, ...]

GRAMMARS: Mapping[str, Any] = {
    "regex": "[a-z0-9 ]{1,60}",
    "json": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
    "choice": ["yes", "no"],
    "grammar": 'root ::= "yes" | "no"',
    "json_object": True,
}
"""A small example of each kind of structured output."""


@dataclass(frozen=True)
class Layout:
    """A server's limits. The defaults are for a probe that does not record them."""

    max_model_len: int
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048
    block_size: int = 16
    vocab_size: int = 256
    dp: int = 1


@dataclass(frozen=True)
class Request:
    prompts: tuple[Prompt, ...] | str
    """Several prompts arrive together, as one batch."""
    max_tokens: int
    params: Mapping[str, Any] = field(default_factory=dict)
    """Sampling parameters, by vLLM's names."""
    replica: int | None = None
    delay: int = 0
    """It is sent once the first request of its wave has got this many tokens."""
    streams: bool = True
    is_chat: bool = False
    abort_after_tokens: int | None = None
    abort_after_seconds: float | None = None


Wave = list[Request]
"""Requests that overlap. The next wave is sent when all of them have ended."""


class Idle(NamedTuple):
    seconds: float


class CannotSend(Exception):
    """A shape does not apply to this server. The message says why."""


class Traffic:
    """Makes one shape's requests. The same seed gives the same lengths and parameters.

    `salt` changes only the made-up tokens, so that a second drill does not find its prompts in the prefix cache.
    """

    def __init__(self, layout: Layout, seed: str, salt: int = 0) -> None:
        self.layout = layout
        self.random = random.Random(seed)
        self._token_random = random.Random(f"{seed}/{salt}")
        # Special tokens are at either end of a vocabulary.
        self.token_ids = range(min(1000, layout.vocab_size // 8), min(30_000, layout.vocab_size * 3 // 4))
        self.replica = self.random.randrange(layout.dp) if layout.dp > 1 else None
        """Requests must go to one replica to be in one batch."""

    def tokens(self, length: int) -> Prompt:
        return tuple(self._token_random.choices(self.token_ids, k=length))

    def short(self) -> int:
        """The length of a prompt that leaves most of the room to its output."""
        return self.random.randint(2, max(2, min(12, self.layout.max_model_len // 8)))

    def request(self, prompt: int | Prompt | list[int] | None = None, max_tokens: int = 4, **options: Any) -> Request:
        """`prompt` is a length, the tokens, or a list of lengths. Prompt and output are cut to the server's limit."""
        prompt = self.short() if prompt is None else prompt
        if isinstance(prompt, tuple):
            prompts = [prompt]
        else:
            prompts = [self.tokens(max(1, length)) for length in ([prompt] if isinstance(prompt, int) else prompt)]
        limit = self.layout.max_model_len
        prompts = [tokens[: limit - 1] for tokens in prompts]
        params = options.pop("params", {})
        # A grammar ends its own request.
        params = {"temperature": 0.0, "ignore_eos": "structured_outputs" not in params, **params}
        max_tokens = max(1, min(max_tokens, limit - max(map(len, prompts))))
        if "min_tokens" in params:
            params["min_tokens"] = min(params["min_tokens"], max_tokens)
        return Request(tuple(prompts), max_tokens, params, **{"replica": self.replica, **options})

    def filling(self, tokens: int) -> list[int]:
        """The lengths of the fewest prompts that have this many tokens together."""
        count = -(-tokens // max(1, self.layout.max_model_len * 3 // 4))
        return [(tokens + index) // count for index in range(count)]


Shape = Callable[[Traffic], Iterable[Wave | Idle]]


class Sent(NamedTuple):
    """How a wave ended."""

    accepted: int
    errors: list[str]
    """For each request that vLLM refused or failed, what it said."""


class Target(Protocol):
    """A server at a URL, or an `LLM`. Only `progress_at` is used by more than one thread."""

    progress_at: float
    """When the latest wave began or got a token or an answer, on the monotonic clock."""

    def max_model_len(self) -> int | None: ...

    def send(self, wave: Wave, cancelled: threading.Event) -> Sent:
        """Returns when every request has ended, which may be never."""

    def failure(self) -> str | None:
        """Why it no longer serves, if it is known not to."""

    def has_other_requests(self) -> bool:
        """Whether it is known to have got requests from anyone else since this was first asked."""

    def largest(self, value: int) -> int:
        """The largest of the values that the ranks pass. Under torchrun, all of them must decide alike."""
