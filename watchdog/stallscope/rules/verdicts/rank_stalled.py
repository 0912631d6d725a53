"""Peers wait for a process that waits for nobody: stopped, in disk wait, busy, or asleep in Python."""

from stallscope.model.finding import Verdict
from stallscope.model.snapshot import WaitKind
from stallscope.rules import causes, messages
from stallscope.rules.context import Cause, Effect, RuleContext
from stallscope.rules.stalls import Stall


def explain(context: RuleContext, stall: Stall) -> Cause:
    seen = [process for process in stall.holders if not context.activities[process.name].awaits_unseen_worker]
    if not seen:
        return _out_of_sight(context, stall)
    at_fault = [process for process in seen if not context.activities[process.name].awaits_outsider] or seen
    holders, first, seconds = [process.name for process in at_fault], at_fault[0], context.age(stall.since)
    doing = messages.doing(first, context.activities[first.name])
    summary = f"{messages.who(holders, 'has')} made no progress for {seconds:.0f} s; {first.name} {doing}."
    if first.wait and first.wait.kind is WaitKind.COLLECTIVE and not first.is_stopped:
        summary += (
            " Every rank that stallscope sees has entered that collective, so check the network and the ranks on "
            "other nodes."
        )
    if waiting := [name for name in stall.waiting if name not in holders]:
        summary += f" {messages.who(waiting, 'waits')}."
    effect = causes.effect_of_stall(context, at_fault)
    return causes.suspicion(
        context, Verdict.RANK_STALLED, effect, at=stall.since, summary=summary, blamed=holders, waiting=stall.waiting
    )


def _out_of_sight(context: RuleContext, stall: Stall) -> Cause:
    engines = [process.name for process in stall.holders]
    summary = (
        f"{messages.who(engines, 'has')} waited {context.age(stall.since):.0f} s for a worker that stallscope cannot "
        f"see. {messages.how_to_see_workers(stall.holders[0])}"
    )
    effect = Effect(drains=True, canary="forward")  # never a hang, since that worker may be hard at work
    return causes.suspicion(
        context, Verdict.RANK_STALLED, effect, at=stall.since, summary=summary, blamed=(), waiting=stall.waiting
    )
