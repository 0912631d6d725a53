"""Operation n of a group differs in kind, transport, dtype, reduce op, root, or a size that must agree."""

from collections.abc import Iterator

from stallscope.model.finding import Divergence
from stallscope.rules import causes, messages, outlived
from stallscope.rules.context import Cause, RuleContext
from stallscope.rules.divergence import Difference, later_differences


def find(context: RuleContext) -> Iterator[Cause]:
    for key, difference in context.differences.items():
        if difference.operations_differ:
            yield _mismatch(context, difference, key in context.outlived)
        later = (
            later_differences(difference, min(context.stopped_at, context.graph.ended_at))
            if key in context.outlived
            else ()
        )
        if anew := next((found for found in later if not outlived.difference(found, context.activities)), None):
            yield _mismatch(context, anew, is_outlived=False)


def _mismatch(context: RuleContext, difference: Difference, is_outlived: bool) -> Cause:
    def describe(divergence: Divergence) -> str:
        sides = " while ".join(map(messages.issues, divergence.sides))
        summary = f"At collective {difference.number} of group {divergence.group}, {sides}."
        splits = {operation.split for operation in difference.operations.values()}
        return summary + " They disagree on how many tokens each rank has." * (len(splits) > 1)

    return causes.proof_of_difference(context, difference, describe, is_outlived=is_outlived)
