"""What keeps a deployment from being called healthy: parts of it that should be in sight and are not."""

from collections.abc import Iterator

from stallscope.model.snapshot import Deployment
from stallscope.rules import wording

_NEEDED_FOR_HEALTH = frozenset({"operations", "queues", "steps", "scheduler", "stops"})


def gaps(deployment: Deployment) -> Iterator[str]:
    for process in deployment.processes:
        if unseen := process.blind & _NEEDED_FOR_HEALTH:
            yield f"{process.name} does not record {' or '.join(sorted(unseen))}, so it cannot be vouched for."
    if deployment.is_starting:
        return
    for process in deployment.core:
        for side in process.groups:
            if side.required and side.id is None:
                yield f"{process.name} has no id for its group {side.name}, so that group cannot be compared."
    incomplete = {
        f"Only {len(members)} of the {members[0].side.size} members of group {members[0].side.name} are in sight. "
        "The others run without the probe, or on a node whose sidecar is not among the --peers that answer."
        for members in deployment.groups.values()
        if members[0].side.required and len(members) < members[0].side.size
    }
    yield from sorted(incomplete)
    if not any(process.is_worker for process in deployment.core):
        yield "No worker is in sight. The workers run on another node or without the probe."


def lacks_members(deployment: Deployment) -> bool:
    return any(each[0].side.required and len(each) < each[0].side.size for each in deployment.groups.values())


def blind_spots(deployment: Deployment) -> Iterator[str]:
    """What the probes say they cannot see."""
    by_text: dict[str, list[str]] = {}
    for process in deployment.processes:
        for text in process.identity.blind_spots:
            by_text.setdefault(text, []).append(process.name)
    for text, names in by_text.items():
        yield f"{wording.names(names)}: {text}."
