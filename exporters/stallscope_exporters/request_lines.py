"""A finding's requests as lines of a report."""

import re
from collections.abc import Sequence

from stallscope.model.scheduled_request import ScheduledRequest
from stallscope.model.snapshot import StalledRequest

_MAX_SCHEDULED = 24


def listing(requests: Sequence[StalledRequest | ScheduledRequest], *, with_ids: bool) -> list[str]:
    stalled = (request for request in requests if isinstance(request, StalledRequest))
    lines = [f"{request.id}: {request.state} for {request.still_seconds:.0f} s" for request in stalled]
    if scheduled := [request for request in requests if isinstance(request, ScheduledRequest)]:
        has_replicas = any(request.replica for request in scheduled)
        lines.append("Requests in the step at fault:")
        for request in scheduled[:_MAX_SCHEDULED]:
            where = f"on replica {request.replica}, " * has_replicas
            lines.append(f"    {f'{request.id}: ' * with_ids}{where}{_described(request)}")
        lines += [f"    ... and {len(scheduled) - _MAX_SCHEDULED} more"] * (len(scheduled) > _MAX_SCHEDULED)
    return lines


def _described(request: ScheduledRequest) -> str:
    lengths = {
        "prompt": request.prompt_tokens,
        "computed": request.computed_tokens,
        "scheduled": request.scheduled_tokens,
        "drafts": request.draft_tokens or None,
    }
    tokens = ", ".join(f"{name} {count}" for name, count in lengths.items() if count is not None)
    params = (f"{name}={value}" for name, value in (request.sampling_params or {}).items())
    sampling = ", ".join(param for param in params if re.fullmatch(r"\w{1,30}=[\w.+-]{1,30}", param))
    return f"{request.state} ({tokens}) {sampling}".rstrip()
