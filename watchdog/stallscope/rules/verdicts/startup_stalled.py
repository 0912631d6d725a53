"""Before serving, ranks wait and no process shows progress."""

from stallscope.model.finding import Verdict
from stallscope.rules import causes, messages
from stallscope.rules.context import Cause, RuleContext
from stallscope.rules.stalls import Stall


def explain(context: RuleContext, stall: Stall) -> Cause | None:
    """Loading may take 40 minutes, so a wait alone says nothing: every process must have been seen doing nothing."""
    if all(context.activities[process.name].awaits_unseen_worker for process in stall.holders):
        return None
    signs = [
        max(p.progress, p.vitals.last_work) if p.vitals else context.now.taken for p in context.now.core if p.alive
    ]
    if context.age(max(signs)) < context.limits.stall_seconds:
        return None
    absent = [process for process in stall.holders if process.wait is None or process.is_stopped]
    first = (absent or stall.holders)[0]
    doing = messages.doing(first, context.activities[first.name])
    summary = f"Start-up has shown no progress for {context.age(max(signs)):.0f} s; {first.name} {doing}."
    if not absent:
        summary += " The rank that it waits for is not in sight."
    blamed = [process.name for process in absent]
    effect = causes.effect_of_stall(context, absent)
    return causes.suspicion(
        context, Verdict.STARTUP_STALLED, effect, at=stall.since, summary=summary, blamed=blamed, waiting=stall.waiting
    )
