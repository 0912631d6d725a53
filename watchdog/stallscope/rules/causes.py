"""Builds findings out of what the rules conclude."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence

from stallscope.model.finding import ADVICE, PROOFS, Confidence, Divergence, Finding, Side, Verdict, in_order
from stallscope.model.snapshot import Member, Operation, Process, Step
from stallscope.rules import culprits, messages
from stallscope.rules.context import Cause, RuleContext
from stallscope_probe.bugs import facts


def cause(
    context: RuleContext,
    verdict: Verdict,
    *,
    at: float,
    summary: str,
    blamed: Iterable[str],
    waiting: Iterable[str] = (),
    divergence: Divergence | None = None,
) -> Cause:
    groups_may_change = facts.groups_may_change(context.now.identity.config)
    confidence = Confidence.PROVED if verdict in PROOFS and not groups_may_change else Confidence.SUSPECTED
    named = in_order(blamed)
    finding = Finding(
        deployment=context.now.name,
        verdict=verdict,
        confidence=confidence,
        summary=summary,
        culprits=named,
        waiting=in_order(set(waiting).difference(named)),
        advice=ADVICE[verdict],
        since=at + context.now.wall_offset if math.isfinite(at) else None,
        divergence=divergence,
    )
    return Cause(at, finding)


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
        follows_empty_step=_follows_empty_step(process, previous),
    )


def _follows_empty_step(process: Process, previous: Step | None) -> bool:
    if process.observed:
        return process.observed.may_follow_empty_step
    return bool(previous.empty_steps if previous else process.empty_steps and not process.steps)
