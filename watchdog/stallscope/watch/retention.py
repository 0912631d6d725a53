"""How long the journals of a deployment that has ended are kept."""

from collections.abc import Sequence

from stallscope.model.snapshot import Deployment

_SHORT_SECONDS = 10 * 60
_LONG_SECONDS = 24 * 3600


def has_ended(deployment: Deployment) -> bool:
    return not any(process.alive for process in deployment.local)


def has_expired(deployment: Deployment, others: Sequence[Deployment], *, is_down: bool) -> bool:
    """A crash or a hang stays in sight for a day, unless another deployment started about then or later."""
    if not has_ended(deployment):
        return False
    ended = max(process.heartbeat for process in deployment.local)
    starts = (min(p.identity.started for p in other.local) for other in others if not has_ended(other))
    awaits_restart = is_down and all(start < ended - _SHORT_SECONDS for start in starts)
    # abs(), since the monotonic times in a journal from before a reboot may lie ahead of ours.
    return abs(deployment.taken - ended) > (_LONG_SECONDS if awaits_restart else _SHORT_SECONDS)
