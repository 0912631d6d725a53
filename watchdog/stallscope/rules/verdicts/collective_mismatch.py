"""Operation n of a group differs in kind, transport, dtype, reduce op, root, or a size that must agree."""

from collections.abc import Iterator

from stallscope.model.finding import Verdict
from stallscope.rules import causes, messages, outlived
from stallscope.rules.context import Cause, RuleContext
from stallscope.rules.divergence import Difference, later_differences


def find(context: RuleContext) -> Iterator[Cause]:
    for key, difference in context.differences.items():
        if difference.operations_differ:
            yield (_mismatch if difference.located else out_of_sight)(context, difference, key in context.outlived)
        later = (
            later_differences(difference, min(context.stopped_at, context.graph.ended_at))
            if key in context.outlived
            else ()
        )
        if anew := next((found for found in later if not outlived.difference(found, context.activities)), None):
            yield _mismatch(context, anew, is_outlived=False)


def _mismatch(context: RuleContext, difference: Difference, is_outlived: bool) -> Cause:
    blamed, divergence = causes.divergence_of(difference.members, difference.number, difference.operations)
    sides = " while ".join(map(messages.issues, divergence.sides))
    summary = f"At operation {difference.number} of group {divergence.group}, {sides}."
    if len({operation.split for operation in difference.operations.values()}) > 1:
        summary += " They disagree on how many tokens each rank has."
    return causes.proof(
        context,
        Verdict.COLLECTIVE_MISMATCH,
        at=difference.at,
        summary=summary + messages.departure(blamed, divergence.departure),
        blamed=blamed,
        waiting=(member.process.name for member in difference.members),
        divergence=divergence,
        outlived=is_outlived,
    )


def out_of_sight(context: RuleContext, difference: Difference, is_outlived: bool) -> Cause:
    """Digests that differ are proof even after the rings have overwritten the operation itself."""
    by_choice: dict[object, list[str]] = {}
    for name, operation in difference.operations.items():
        by_choice.setdefault((operation.digest, operation.openings), []).append(name)
    largest = max(by_choice.values(), key=len)
    has_majority = 2 * len(largest) > len(difference.operations)
    cause = causes.proof(
        context,
        Verdict.COLLECTIVE_MISMATCH if difference.operations_differ else Verdict.STEP_SKEW,
        at=difference.at,
        summary=(
            f"The members of group {difference.members[0].side.name} diverged before operation {difference.number}, "
            "longer ago than the journals reach."
        ),
        blamed=(name for name in difference.operations if not has_majority or name not in largest),
        waiting=difference.operations,
        outlived=is_outlived,
    )
    gives_wrong_answers = cause.finding.is_proof and difference.members[0].side.name == "tp"
    return cause._replace(effect=cause.effect._replace(drains=True)) if gives_wrong_answers else cause
