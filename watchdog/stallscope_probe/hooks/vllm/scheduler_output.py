"""Reads vLLM's scheduler and its output. Only counts and request ids leave here: no prompt text, no token id."""

import itertools
import time
from collections.abc import Iterable, Mapping
from typing import Any

_MAX_REQUESTS = 128
_MAX_NEW_REQUESTS = 64
_MAX_ID_LENGTH = 80

NewRequest = tuple[str, int | None, int | None, Any]
"""A request's id, the length of its prompt, its computed tokens, and vLLM's object of its sampling parameters."""


def keep(output: Any) -> tuple[int, int, Any]:
    """A step's tokens and requests, and what a later dump needs, in a time that the batch's size does not change.

    The output itself must not be kept: its multimodal tensors hold slots in vLLM's shared-memory arena.
    """
    tokens = getattr(output, "total_num_scheduled_tokens", None)
    if tokens is None:
        return _keep_v0(output)
    started = output.scheduled_new_reqs
    new = _keep_requests(started[:_MAX_NEW_REQUESTS]) if started else []
    scheduled = output.num_scheduled_tokens
    drafts, finished = output.scheduled_spec_decode_tokens, output.finished_req_ids
    return tokens, len(scheduled), (tokens, scheduled, new, output.scheduled_cached_reqs, drafts, finished)


def _keep_requests(started: list[Any]) -> list[NewRequest]:
    return [(r.req_id, len(r.prompt_token_ids or ()), r.num_computed_tokens, r.sampling_params) for r in started]


def _keep_v0(request: Any) -> tuple[int, int, Any]:
    # V0 reuses these objects in later steps, so they are read now.
    groups = request.seq_group_metadata_list
    scheduled = {group.request_id: group.token_chunk_size or 1 for group in groups}
    tokens = sum(scheduled.values())
    new = [_keep_v0_prompt(group) for group in groups if group.is_prompt]
    return tokens, len(groups), (tokens, scheduled, new, [], {}, request.finished_requests_ids or ())


def _keep_v0_prompt(group: Any) -> NewRequest:
    for data in getattr(group, "seq_data", {}).values():
        return group.request_id, data.get_prompt_len(), data.get_num_computed_tokens(), group.sampling_params
    return group.request_id, None, None, None


def expand(
    tokens: int,
    scheduled: Mapping[str, int],
    new: list[NewRequest],
    cached: Any,
    drafts: Mapping[str, list[int]],
    finished: Iterable[str],
) -> dict[str, object]:
    """Takes what `keep` kept, and gives what the journal may hold of it."""
    return {
        "total_num_scheduled_tokens": int(tokens),
        "num_requests": len(scheduled),
        "num_scheduled_tokens": _by_request(list(scheduled.items())),
        "scheduled_new_reqs": [
            {"req_id": clip(request), "prompt_token_ids_len": length, "num_computed_tokens": done}
            for request, length, done, _ in new[:_MAX_NEW_REQUESTS]
        ],
        "num_computed_tokens": _by_request(_computed(cached)),
        "num_spec_decode_tokens": _by_request([(request, len(ids)) for request, ids in list(drafts.items())]),
        "finished_req_ids": [clip(request) for request in list(finished)[:_MAX_REQUESTS]],
        "truncated": len(scheduled) > _MAX_REQUESTS or len(new) >= _MAX_NEW_REQUESTS,
    }


def longest_request(_tokens: int, scheduled: Mapping[str, int], new: Any, cached: Any, *_: Any) -> int:
    """Takes what `keep` kept. The length is that at the end of the step."""
    computed = [*_computed(cached), *((request, done) for request, _, done, _ in new)]
    return int(max((done + scheduled.get(request, 0) for request, done in computed), default=0))


def _computed(cached: Any) -> list[tuple[str, int]]:
    if isinstance(cached, list):  # to 0.9.1
        return [(request.req_id, request.num_computed_tokens) for request in cached]
    return list(zip(cached.req_ids, cached.num_computed_tokens, strict=False))


def _by_request(counts: Iterable[tuple[str, int]]) -> dict[str, int]:
    return {clip(request): int(count) for request, count in itertools.islice(counts, _MAX_REQUESTS)}


def clip(request_id: object) -> str:
    """Clients choose request ids. Plain and short, so that a full dump always fits its slot."""
    return "".join(c if " " <= c <= "~" and c not in '"\\' else "?" for c in str(request_id)[-_MAX_ID_LENGTH:])


def unfinished(scheduler: Any) -> int:
    count = getattr(scheduler, "get_num_unfinished_requests", None) or scheduler.get_num_unfinished_seq_groups
    return max(0, count())


def is_paused(scheduler: Any) -> bool:
    return getattr(getattr(scheduler, "pause_state", None), "name", "UNPAUSED") != "UNPAUSED"


def oldest_age(scheduler: Any) -> float:
    try:
        oldest = next(iter(getattr(scheduler, "requests", {}).values()), None)
    except RuntimeError:  # the engine's thread changed the table
        return 0.0
    return max(0.0, time.time() - (getattr(oldest, "arrival_time", None) or time.time()))


def waiting_for_remote_kv(scheduler: Any) -> int:
    requests = list(getattr(scheduler, "requests", {}).values())
    return sum(getattr(request.status, "name", None) == "WAITING_FOR_REMOTE_KVS" for request in requests)
