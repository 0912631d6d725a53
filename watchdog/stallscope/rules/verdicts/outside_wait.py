"""The ranks wait for a process that is no part of vLLM, such as a trainer. It has no culprit."""

from stallscope.model.finding import Verdict
from stallscope.rules import causes, messages
from stallscope.rules.context import Cause, RuleContext
from stallscope.rules.stalls import Stall


def explain(context: RuleContext, stall: Stall) -> Cause | None:
    if not all(context.activities[process.name].awaits_outsider for process in stall.holders):
        return None
    names, first = [process.name for process in stall.holders], stall.holders[0]
    where = f" {messages.waiting_place(first, first.wait)}" if first.wait else ""
    during = f", during the RPC {first.rpc}," if first.task_since and first.rpc else ""
    summary = (
        f"{messages.who(names, 'has')} waited {context.quiet_for(first):.0f} s{where}{during} for a process outside "
        "this vLLM, such as a trainer."
    )
    waiting, effect = (*stall.waiting, *names), causes.effect_of_stall(context, ())
    return causes.suspicion(
        context, Verdict.OUTSIDE_WAIT, effect, at=stall.since, summary=summary, blamed=(), waiting=waiting
    )
