"""A rank has left a step without an operation that a peer issued in it.

The rank may never issue another operation to compare. Nor need there be a cycle of waits to find: on a GPU the peer's
host blocks where no hook sees it, and vLLM 0.35's engine spins for a second before it waits for a reply.
"""

from collections.abc import Iterator

from stallscope.model.finding import Verdict
from stallscope.model.snapshot import Member, Operation, Process, WaitKind
from stallscope.rules import causes, messages
from stallscope.rules.context import HISTORY_SECONDS, Cause, RuleContext
from stallscope.rules.divergence import comparable
from stallscope.rules.waits import NEED_EVERYONE
from stallscope_probe.journal.layout import is_lockstep


def find(context: RuleContext) -> Iterator[Cause]:
    for key, members in context.now.groups.items():
        name, difference = members[0].side.name, context.differences.get(key)
        # After a skew of steps the numbers no longer pair the right steps. After a mismatch in form they still do.
        is_paired = difference is None or (key in context.outlived and difference.operations_differ and name == "tp")
        if is_paired and is_lockstep(name) and (cause := _in_group(context, comparable(members))):
            yield cause


def _in_group(context: RuleContext, members: tuple[Member, ...]) -> Cause | None:
    if not members:
        return None
    leader = max(members, key=lambda member: member.side.issued)
    number = min(member.side.issued for member in members) + 1
    issued = leader.side.at(number) if leader.side.issued >= number else None
    if issued is None or not issued.step or issued.call.kind not in NEED_EVERYONE or not _is_exact(leader.process):
        return None
    behind = [member.process for member in members if member.side.issued < number and _is_exact(member.process)]
    ended = {each.name: when for each in behind if (when := _ended_rpc_at(context, each, leader.process))}
    left = ended or {each.name: when for each in behind if (when := _left_step_at(each, leader.process, issued))}
    if not left or (at := max(issued.entered, *left.values())) >= min(context.stopped_at, context.graph.ended_at):
        return None
    operations = {p.name: side.at(number) for p, side in members if side.issued >= number or p.name in left}
    blamed, divergence = causes.divergence_of(members, number, operations)
    if divergence.departure is None and len(blamed) == len(operations) and context.age(at) < HISTORY_SECONDS:
        return None
    summary = (
        f"{leader.process.name} issued {messages.kind(issued.call.kind)} {number} of group {divergence.group}, "
        f"and {messages.names(left)} {'went back to the engine' if ended else 'began the next step'} without it."
    )
    return causes.proof(
        context,
        Verdict.COLLECTIVE_MISMATCH if ended else Verdict.STEP_SKEW,
        at=at,
        summary=summary + messages.departure(blamed, divergence.departure),
        blamed=blamed,
        waiting=operations,
        divergence=divergence,
    )


def _is_exact(process: Process) -> bool:
    unseen = process.blind & {"steps", "queues"}
    return process.steady and not unseen and process.identity.config.get("runner") != "v0"


def _ended_rpc_at(context: RuleContext, process: Process, peer: Process) -> float | None:
    """When the process went back to its queue, if it has done every RPC that its peer has begun."""
    wait = context.graph.waits.get(process.name)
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
        if theirs and ours and (theirs.step >= issued.step or side.name == "tp"):
            paired = ours.step + issued.step - theirs.step
            if following := next((step for step in process.steps if step.serial > paired), None):
                return following.opened
    return None
