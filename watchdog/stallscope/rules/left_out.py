"""A rank has left a step without an operation that a peer issued in it.

On a GPU the peer's host has long returned from that call and blocks where no hook sees it, so there is no cycle of
waits to find; and the rank may never issue another operation to compare.
"""

from collections.abc import Iterator

from stallscope.model.finding import Verdict
from stallscope.model.snapshot import Member, Operation, Process, WaitKind
from stallscope.rules import partings, reporting, wording
from stallscope.rules.scene import Cause, Scene
from stallscope.rules.waits import NEED_EVERYONE
from stallscope_probe.releases import LOCKSTEP_GROUPS

# On gloo the peer enters a blocking wait within this time, and the deadlock then tells more.
_LEAST_AGE_SECONDS = 0.2


def find(scene: Scene) -> Iterator[Cause]:
    for key, members in scene.now.groups.items():
        agrees_so_far = _is_lockstep(members[0].side.name) and key not in scene.partings
        if agrees_so_far and (cause := _in_group(scene, partings.comparable(members))):
            yield cause


def _is_lockstep(group: str) -> bool:
    return group.partition(":")[0] in LOCKSTEP_GROUPS


def _in_group(scene: Scene, members: tuple[Member, ...]) -> Cause | None:
    if not members:
        return None
    leader = max(members, key=lambda member: member.side.issued)
    number = min(member.side.issued for member in members) + 1
    issued, wait = leader.side.at(number), scene.graph.waits.get(leader.process.name)
    if issued is None or not issued.step or issued.call.kind not in NEED_EVERYONE or not _is_exact(leader.process):
        return None
    is_blocked_in_it = wait is not None and wait.blocking and wait.target == leader.side.id
    if is_blocked_in_it or scene.age(issued.entered) < _LEAST_AGE_SECONDS:
        return None
    behind = (member.process for member in members if member.side.issued < number and _is_exact(member.process))
    left = {process.name: when for process in behind if (when := _left_at(process, leader.process, issued))}
    if not left or (at := max(issued.entered, *left.values())) >= min(scene.stopped_at, scene.graph.ended_at):
        return None
    operations = {p.name: side.at(number) for p, side in members if side.issued >= number or p.name in left}
    blamed, divergence = reporting.divergence_of(members, number, operations)
    summary = (
        f"{leader.process.name} issued {wording.kind(issued.call.kind)} {number} of group {divergence.group}, "
        f"and {wording.names(left)} left that step without it."
    )
    summary += wording.departure(blamed, divergence.departure)
    return reporting.cause(
        scene, Verdict.STEP_SKEW, at=at, summary=summary, blamed=blamed, waiting=operations, divergence=divergence
    )


def _is_exact(process: Process) -> bool:
    unseen = process.blind & {"steps", "queues"}
    return process.steady and not unseen and process.identity.config.get("runner") != "v0"


def _left_at(process: Process, peer: Process, issued: Operation) -> float | None:
    """When the process left the step in which its peer issued the operation, if it has."""
    if (wait := process.wait) and wait.kind is WaitKind.READ:
        inboxes = (end for end in peer.channels if end.id == wait.target and end.is_queue and not end.writes)
        if any(inbox.passed < wait.number for inbox in inboxes):  # it has done every RPC that the peer has begun
            return wait.since
    # Steps are paired by an operation that both issued, in any group.
    own = {side.id: side for side in process.groups if side.id and _is_lockstep(side.name)}
    for side in (side for side in peer.groups if side.id in own):
        number = min(side.issued, own[side.id or ""].issued)
        theirs, ours = side.at(number), own[side.id or ""].at(number)
        # Only TP ranks are known to run a step for each of the other's, whether or not it has an operation.
        if theirs and ours and (theirs.step == issued.step or side.name == "tp"):
            paired = ours.step + issued.step - theirs.step
            if following := next((step for step in process.steps if step.serial > paired), None):
                return following.opened
    return None
