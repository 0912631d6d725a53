"""A finding's requests as lines of a report."""

from collections.abc import Sequence

from stallscope.model.scheduled_request import ScheduledRequest
from stallscope.model.snapshot import StalledRequest

_MAX_SCHEDULED = 24


def listing(requests: Sequence[StalledRequest | ScheduledRequest]) -> list[str]:
    stalled = (request for request in requests if isinstance(request, StalledRequest))
    lines = [f"{request.id}: {request.state} for {request.still_seconds:.0f} s" for request in stalled]
    if scheduled := [request for request in requests if isinstance(request, ScheduledRequest)]:
        lines.append("Requests in the step at fault:")
        lines += (f"    {r.id}: {r.state}, {r.as_option().replace(',', ', ')}" for r in scheduled[:_MAX_SCHEDULED])
        lines += [f"    ... and {len(scheduled) - _MAX_SCHEDULED} more"] * (len(scheduled) > _MAX_SCHEDULED)
    return lines
