"""Builds findings, and their effects on serving, out of what the rules conclude."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from stallscope.model.canary import CanaryKind
from stallscope.model.finding import ADVICE, Confidence, Divergence, Failure, Finding, Side, Verdict, in_order
from stallscope.model.links import linked_to
from stallscope.model.snapshot import Member, Operation, Process
from stallscope.rules import culprits, messages
from stallscope.rules.activity import Doing
from stallscope.rules.context import Cause, Effect, RuleContext
from stallscope.rules.divergence import Difference
from stallscope_probe.bugs import facts

_PROOF_HANG_SECONDS = 1.0


def suspicion(
    context: RuleContext,
    verdict: Verdict,
    effect: Effect,
    *,
    at: float,
    summary: str,
    blamed: Iterable[str],
    waiting: Iterable[str] = (),
) -> Cause:
    """A finding that rests on a timeout."""
    named = in_order(blamed)
    finding = Finding(
        deployment=context.now.name,
        verdict=verdict,
        confidence=Confidence.SUSPECTED,
        summary=summary,
        culprits=named,
        waiting=in_order(set(waiting).difference(named)),
        advice=ADVICE[verdict],
        since=at + context.now.wall_offset if math.isfinite(at) else None,
    )
    return Cause(at, finding, effect)


def effect_of_stall(
    context: RuleContext, suspects: Sequence[Process], since: float | None = None, canary: CanaryKind = "forward"
) -> Effect:
    """A stall drains at once, and is a hang once its suspects have shown no work for long enough.

    Give `since` where they keep moving although requests do not. Without suspects, every engine and worker counts.
    """
    signs = [
        max(p.vitals.last_work, context.activities[p.name].last_work if since is None else since)
        if p.vitals
        else context.now.taken
        for p in suspects or context.now.core
        if p.alive
    ]
    hangs = context.age(max(signs, default=context.now.taken)) >= context.limits.hang_seconds
    return Effect(drains=True, hangs=hangs, canary=canary)


def effect_of_proof(
    context: RuleContext, finding: Finding, patience: float = _PROOF_HANG_SECONDS, group: str | None = None
) -> Effect:
    """A proof that holds is a hang once a process that works with its ranks has waited for `patience` seconds.

    `group` names the group that diverged, for a finding that cannot say at which operation.
    """
    # The ranks of a TP group each hold a part of every layer, so different exchanges give wrong answers.
    gives_wrong_answers = finding.is_proof and (group or finding.kind[1]) == "tp"
    if finding.outlived:
        return Effect(drains=gives_wrong_answers, gives_wrong_answers=gives_wrong_answers)
    if not finding.is_proof:
        suspects = [process for process in context.now.processes if process.name in finding.culprits]
        drains = longest_wait(context, context.now.core) >= context.limits.stall_seconds
        return effect_of_stall(context, suspects)._replace(drains=drains)
    names = {*finding.culprits, *finding.waiting}
    hangs = longest_wait(context, linked_to(context.now, names) if names else context.now.core) >= patience
    return Effect(drains=hangs or gives_wrong_answers, hangs=hangs, gives_wrong_answers=gives_wrong_answers)


def proof(
    context: RuleContext,
    verdict: Verdict,
    *,
    at: float,
    summary: str,
    blamed: Iterable[str],
    waiting: Iterable[str] = (),
    divergence: Divergence | None = None,
    failure: Failure | None = None,
    outlived: bool = False,
    effect: Callable[[RuleContext, Finding], Effect] = effect_of_proof,
) -> Cause:
    """A finding that needs no timeout. It is only suspected where ranks may join or leave their groups."""
    confidence = Confidence.SUSPECTED if facts.groups_may_change(context.now.identity.config) else Confidence.PROVED
    plain = suspicion(context, verdict, Effect(drains=False), at=at, summary=summary, blamed=blamed, waiting=waiting)
    finding = replace(plain.finding, confidence=confidence, divergence=divergence, failure=failure, outlived=outlived)
    return Cause(at, finding, effect(context, finding))


def proof_of_difference(
    context: RuleContext, difference: Difference, describe: Callable[[Divergence], str], *, is_outlived: bool
) -> Cause:
    """A mismatch or a skew. Digests that differ prove it even after the rings have overwritten the operation itself."""
    group, names = difference.members[0].side.name, [member.process.name for member in difference.members]
    if difference.located:
        blamed, divergence = divergence_of(difference.members, difference.number, difference.operations)
        summary = describe(divergence) + messages.departure(blamed, divergence.departure)
    else:
        digests = {name: (issued.digest, issued.openings) for name, issued in difference.operations.items()}
        [(usual, count)] = Counter(digests.values()).most_common(1)
        blamed = tuple(name for name in digests if 2 * count <= len(digests) or digests[name] != usual)
        divergence, names = None, list(digests)
        summary = f"The members of group {group} diverged before collective {difference.number}. "
        summary += "The journals no longer hold the collective at which they diverged."
    return proof(
        context,
        Verdict.COLLECTIVE_MISMATCH if difference.operations_differ else Verdict.STEP_SKEW,
        at=difference.at,
        summary=summary,
        blamed=blamed,
        waiting=names,
        divergence=divergence,
        outlived=is_outlived,
        effect=functools.partial(effect_of_proof, group=group),
    )


def longest_wait(context: RuleContext, processes: Sequence[Process]) -> float:
    """The longest that one of them has waited for a peer. One that is in a step may wait where no hook sees it."""
    activities = (context.activities[process.name] for process in processes if process.alive)
    since = (a.since for a in activities if a.since is not None and (a.doing is not Doing.IN_RPC or a.has_step))
    return context.age(min(since, default=context.now.taken))


def divergence_of(
    members: Sequence[Member], number: int, operations: Mapping[str, Operation | None]
) -> tuple[tuple[str, ...], Divergence]:
    """The culprits and the sides at operation `number`. None stands for a member that will never issue it."""
    choices: dict[str, Hashable] = {
        name: issued and (issued.call.form, issued.size, issued.opens_step) for name, issued in operations.items()
    }
    blamed, departure = culprits.blame(members, number, choices)
    by_choice: dict[Hashable, list[Member]] = {}
    for member in members:
        if (name := member.process.name) in operations:
            issued = operations[name]
            by_choice.setdefault((choices[name], issued and issued.call.site), []).append(member)
    sides = tuple(_side(alike, number, operations[alike[0].process.name]) for alike in by_choice.values())
    return blamed, Divergence(members[0].side.name, number, sides, departure)


def _side(alike: Sequence[Member], number: int, issued: Operation | None) -> Side:
    process, membership = alike[0]
    last = membership.at(min(number - 1, membership.issued))
    reference = issued or last
    step = process.step(reference.step) if reference else None
    previous = process.step(last.step) if last else None
    return Side(
        processes=in_order(member.process.name for member in alike),
        operation=messages.operation(issued) if issued else None,
        kind=issued.call.kind if issued else None,
        call_site=issued.call.site if issued else (),
        step=reference.step if reference else None,
        step_kind=step.kind if step else None,
        opens_step=bool(issued and issued.opens_step),
        draft_pass=issued.draft_pass if issued else 0,
        previous_step_kind=previous.kind if previous else None,
        previous_draft_passes=previous.draft_passes if previous else 0,
        previous_undrafted_length=previous.undrafted_length if previous else 0,
        follows_empty_step=bool(previous.empty_steps if previous else process.empty_steps and not process.steps),
    )
