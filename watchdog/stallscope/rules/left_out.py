"""A rank has left a step without an operation that a peer issued in it.

The rank may never issue another operation to compare. Nor need there be a cycle of waits to find: on a GPU the peer's
host blocks where no hook sees it, and vLLM 0.35's engine spins for a second before it waits for a reply.
"""

from collections.abc import Iterator

from stallscope.model.finding import Verdict
from stallscope.model.snapshot import Member, Operation, Process, WaitKind
from stallscope.rules import partings, reporting, wording
from stallscope.rules.scene import HISTORY_SECONDS, Cause, Scene
from stallscope.rules.waits import NEED_EVERYONE
from stallscope_probe.journal.layout import is_lockstep


def find(scene: Scene) -> Iterator[Cause]:
    for key, members in scene.now.groups.items():
        name, parting = members[0].side.name, scene.partings.get(key)
        # After a skew of steps the numbers no longer pair the right steps. After a mismatch in form they still do.
        is_paired = parting is None or (key in scene.outlived and parting.in_form and name == "tp")
        if is_paired and is_lockstep(name) and (cause := _in_group(scene, partings.comparable(members))):
            yield cause


def _in_group(scene: Scene, members: tuple[Member, ...]) -> Cause | None:
    if not members:
        return None
    leader = max(members, key=lambda member: member.side.issued)
    number = min(member.side.issued for member in members) + 1
    issued = leader.side.at(number) if leader.side.issued >= number else None
    if issued is None or not issued.step or issued.call.kind not in NEED_EVERYONE or not _is_exact(leader.process):
        return None
    behind = [member.process for member in members if member.side.issued < number and _is_exact(member.process)]
    ended = {each.name: when for each in behind if (when := _ended_rpc_at(scene, each, leader.process))}
    left = ended or {each.name: when for each in behind if (when := _left_step_at(each, leader.process, issued))}
    if not left or (at := max(issued.entered, *left.values())) >= min(scene.stopped_at, scene.graph.ended_at):
        return None
    operations = {p.name: side.at(number) for p, side in members if side.issued >= number or p.name in left}
    blamed, divergence = reporting.divergence_of(members, number, operations)
    if divergence.departure is None and len(blamed) == len(operations) and scene.age(at) < HISTORY_SECONDS:
        return None
    summary = (
        f"{leader.process.name} issued {wording.kind(issued.call.kind)} {number} of group {divergence.group}, "
        f"and {wording.names(left)} {'went back to the engine' if ended else 'began the next step'} without it."
    )
    return reporting.cause(
        scene,
        Verdict.COLLECTIVE_MISMATCH if ended else Verdict.STEP_SKEW,
        at=at,
        summary=summary + wording.departure(blamed, divergence.departure),
        blamed=blamed,
        waiting=operations,
        divergence=divergence,
    )


def _is_exact(process: Process) -> bool:
    unseen = process.blind & {"steps", "queues"}
    return process.steady and not unseen and process.identity.config.get("runner") != "v0"


def _ended_rpc_at(scene: Scene, process: Process, peer: Process) -> float | None:
    """When the process went back to its queue, if it has done every RPC that its peer has begun."""
    wait = scene.graph.waits.get(process.name)
    if wait is None or wait.kind is not WaitKind.READ:
        return None
    inboxes = (end for end in peer.channels if end.id == wait.target and end.is_queue and not end.writes)
    return wait.since if any(inbox.passed < wait.number for inbox in inboxes) else None


def _left_step_at(process: Process, peer: Process, issued: Operation) -> float | None:
    """When it left the step in which its peer issued the operation. Steps are paired by one that both issued."""
    own = {side.id: side for side in process.groups if side.id and is_lockstep(side.name)}
    for side in (side for side in peer.groups if side.id in own):
        number = min(side.issued, own[side.id or ""].issued)
        theirs, ours = side.at(number), own[side.id or ""].at(number)
        # Only TP ranks are known to run a step for each of the other's, whether or not it has an operation.
        if theirs and ours and (theirs.step == issued.step or side.name == "tp"):
            paired = ours.step + issued.step - theirs.step
            if following := next((step for step in process.steps if step.serial > paired), None):
                return following.opened
    return None
