"""Every rank issued the same work, and the device does not finish it. Also with one GPU."""

from stallscope.model.finding import Verdict
from stallscope.model.snapshot import GpuUse, Process
from stallscope.rules import causes, messages
from stallscope.rules.context import Cause, RuleContext
from stallscope.rules.stalls import Stall


def explain(context: RuleContext, stall: Stall | None) -> Cause | None:
    stuck = [process for process in context.now.core if _is_stuck(context, process)]
    names = [process.name for process in stuck]
    if not stuck or (stall and any(holder.name not in names or holder.is_stopped for holder in stall.holders)):
        return None
    since = max(process.progress for process in stuck)
    summary = (
        f"The {messages.agree(names, 'GPU', 'GPUs')} of {messages.who(names, 'has')} not finished the work issued "
        f"{context.age(since):.0f} s ago, and no rank that stallscope sees is behind."
    )
    uses = {process.vitals and process.vitals.gpu for process in stuck}
    if GpuUse.WORKING in uses:
        summary += " The GPU's memory is active, but the forward pass has taken far longer than one of its size should."
    elif GpuUse.SPINNING in uses:
        summary += (
            " A kernel is running without any memory activity, which is typical of a kernel that waits for another GPU."
        )
    waiting = stall.waiting if stall else ()
    effect = causes.effect_of_stall(context, stuck)
    return causes.suspicion(
        context, Verdict.DEVICE_STALLED, effect, at=since, summary=summary, blamed=names, waiting=waiting
    )


def _is_stuck(context: RuleContext, process: Process) -> bool:
    """A GPU in a long pass is at work, and one whose collective some peer has yet to issue is only waiting."""
    is_quiet = process.alive and process.device_is_behind and context.quiet_for(process) >= context.limits.stall_seconds
    return is_quiet and not context.activities[process.name].is_at_work and not any(context.graph.laggards(process))
