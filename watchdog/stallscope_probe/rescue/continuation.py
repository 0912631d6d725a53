"""Decides whether a request can go on exactly on another replica, and builds the request that does so.

Only fields that are known to be harmless may be set, so a field that a later release adds keeps a request from moving.
"""

import copy
from collections.abc import Iterable
from typing import Any

from stallscope_probe.hooks.vllm import identity, releases
from stallscope_probe.rescue.requests import Request


def of(request: Request, config: Any) -> Any:
    """vLLM's request for the rest of the answer, or None if that could differ from what the client would have got."""
    original, tokens = request.original, request.tokens
    others = (getattr(original, name) for name in original.__struct_fields__ if name not in releases.PORTABLE_FIELDS)
    if request.left is not None or any(_is_set(value, False) for value in others):
        return None
    if _has_any(original, releases.TIED_TO_A_REPLICA):
        return None
    rest = copy.copy(original)
    rest.data_parallel_rank = None
    if not request.output_at:  # nothing has come back yet, so it simply starts again
        return rest
    if request.has_siblings or _has_any(config, releases.CONFIG_WITH_HISTORY) or _has_history(original):
        return None
    rest.prompt_token_ids = [*original.prompt_token_ids, *tokens]
    rest.sampling_params = sampling = copy.copy(original.sampling_params)
    sampling.max_tokens -= len(tokens)
    sampling.min_tokens = max(0, sampling.min_tokens - len(tokens))
    return rest


def _has_any(owner: Any, paths: Iterable[str]) -> bool:
    return any(identity.first_of(owner, [path]) for path in paths)


def _has_history(original: Any) -> bool:
    """Whether its next token may depend on which of the earlier ones were output, as with a seed or a penalty."""
    if (sampling := original.sampling_params) is None:
        return True
    usual = type(sampling)()
    others = (name for name in sampling.__struct_fields__ if name not in releases.SAMPLING_WITHOUT_HISTORY)
    return any(_is_set(getattr(sampling, name), getattr(usual, name)) for name in others)


def _is_set(value: object, default: object) -> bool:
    """An array or a tensor counts as set, and is not compared, since that gives no plain answer."""
    if isinstance(value, list | dict | set | frozenset):
        return bool(value)
    return value != default if isinstance(value, int | float | str) else value is not None
