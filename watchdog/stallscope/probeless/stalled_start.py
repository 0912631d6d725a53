"""Finds a stalled start in logs and stacks, which do not show for how long each process has done no work."""

from stallscope.model.finding import Verdict
from stallscope.rules import causes, messages, stalls, verdicts
from stallscope.rules.context import Cause, Effect, RuleContext


def suspicions(context: RuleContext) -> list[Cause]:
    """Only a wait shows that a start has stalled, and only if no process was seen to work meanwhile."""
    if not context.now.is_starting:
        return verdicts.suspicions(context)
    if (stall := stalls.find(context)) is None:
        return []
    living = (process for process in context.now.core if process.alive)
    last_work = max(max(p.progress, p.vitals.last_work) if p.vitals else context.now.taken for p in living)
    if context.age(last_work) < context.limits.stall_seconds:
        return []
    absent = [process for process in stall.holders if process.wait is None or process.is_stopped]
    first = (absent or stall.holders)[0]
    summary = f"The start shows no progress; {first.name} {messages.doing(first, context.activities[first.name])}."
    blamed, effect = [process.name for process in absent], Effect(drains=True)
    return [
        causes.suspicion(
            context,
            Verdict.STARTUP_STALLED,
            effect,
            at=stall.since,
            summary=summary,
            blamed=blamed,
            waiting=stall.waiting,
        )
    ]
