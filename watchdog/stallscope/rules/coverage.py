"""What keeps a deployment from being called healthy: parts of it that should be in sight and are not."""

from collections import Counter
from collections.abc import Iterator

from stallscope.model.blind_spots import BlindSpot, Unseen
from stallscope.model.snapshot import Deployment, Member
from stallscope.rules import messages

_NEEDED_FOR_HEALTH = frozenset({"operations", "queues", "steps", "scheduler", "stops", "requests"})


def gaps(deployment: Deployment) -> Iterator[BlindSpot]:
    for process in deployment.processes:
        if unseen := process.blind & _NEEDED_FOR_HEALTH:
            text = (
                f"{process.name} does not record {' or '.join(sorted(unseen))}, so stallscope cannot tell whether it "
                "is healthy."
            )
            yield Unseen.NOT_RECORDED.says(text)
    if deleted := [process.name for process in deployment.processes if "journal" in process.blind]:
        yield Unseen.JOURNAL_DELETED.says(
            f"The journal of {messages.names(deleted)} was deleted, so only this sidecar still sees it. Restart vLLM, "
            "and make sure that no cleanup job deletes files in STALLSCOPE_DIR."
        )
    # A worker has its journal before its engine first writes to it.
    has_called = not deployment.is_starting or any(process.channels for process in deployment.core)
    if has_called and not any(process.is_worker for process in deployment.core):
        yield Unseen.NO_WORKER.says(
            "stallscope cannot see any worker. "
            f"{messages.how_to_see_workers((*deployment.core, *deployment.processes)[0])}"
        )
    if deployment.is_starting:
        return
    for process in deployment.core:
        for side in process.groups:
            if side.required and side.id is None:
                text = (
                    f"{process.name} has no id for its group {side.name}, so its collectives cannot be compared with "
                    "the other ranks'."
                )
                yield Unseen.GROUP_WITHOUT_ID.says(text)
    incomplete = {
        f"stallscope sees only {len(members)} of the {members[0].side.size} members of group {members[0].side.name}. "
        "The others may run without the probe, or with another release of it. If they run on another node, check that "
        "its sidecar is in --peers and answers."
        for members in _incomplete_groups(deployment)
    }
    yield from map(Unseen.MEMBERS_MISSING.says, sorted(incomplete))


def lacks_members(deployment: Deployment) -> bool:
    return any(_incomplete_groups(deployment))


def lacks_journals(deployment: Deployment) -> bool:
    """Some of its processes are known to be out of sight: the first of them, a group's member, or a queue's writer."""
    queues = (ends for ends in deployment.channels.values() if ends[0][1].is_queue)
    has_gaps = lacks_members(deployment) or not all(any(end.writes for _, end in ends) for ends in queues)
    return not any(p.identity.root for p in deployment.processes) or (has_gaps and not deployment.is_starting)


def _incomplete_groups(deployment: Deployment) -> Iterator[tuple[Member, ...]]:
    for key, members in deployment.groups.items():
        is_short = members[0].side.required and len(members) < members[0].side.size
        if is_short and not any(key in member.process.identity.ended_groups for member in members):
            yield members


def blind_spots(deployment: Deployment) -> Iterator[BlindSpot]:
    """What the probes say that they cannot see, and the patches over which they differ."""
    if deployment.is_port_taken:
        yield Unseen.NO_PROBE.says(
            "This deployment has exited, and a server without the probe now listens on its port."
        )
    by_text: dict[str, list[str]] = {}
    for process in deployment.processes:
        for text in process.identity.blind_spots:
            by_text.setdefault(text, []).append(process.name)
    for text, names in by_text.items():
        code = deployment.by_name[names[0]].identity.blind_spot_codes.get(text, "other")
        yield BlindSpot(code, f"{messages.names(names)}: {text}.")
    has_api_server = any("accept" in process.hand_overs for process in deployment.processes)
    is_ending = any(process.marks or not process.alive for process in deployment.processes)
    if not (has_api_server or is_ending) and any(
        process.outcomes and process.backlog.schedules for process in deployment.core
    ):
        yield Unseen.COUNTED_AT_ENGINE.says(
            "stallscope sees no Python API server, so it counts requests at the engine. It cannot see a request that "
            "is stuck before it reaches the engine, or after its tokens have left the engine."
        )
    states = {(patch.id, patch.state) for process in deployment.core for patch in process.identity.patches}
    for patch_id, count in sorted(Counter(patch_id for patch_id, _ in states).items()):
        if count > 1:
            advice = "Give every rank the same vLLM release and STALLSCOPE_PATCHES."
            yield Unseen.PATCHES_DIFFER.says(f"The patch {patch_id} is not in the same state on every rank. {advice}")
