"""What a sidecar would have suspected of a deployment that ended unseen, from the waits that its journals hold."""

from dataclasses import replace

from stallscope.model.finding import Finding, Verdict
from stallscope.rules.context import RuleContext
from stallscope.rules.verdicts import findings_of, suspicions


def stall_before_the_end(context: RuleContext) -> list[Finding]:
    """For a deployment that is first seen dead: a stall that preceded its end, unless a finding explains that stall."""
    findings = findings_of(context)
    stalls = [cause.finding for cause in suspicions(_last_moment(context))]
    return [
        stall
        for stall in stalls
        if all(f.verdict is Verdict.RANK_FAILED and not set(f.culprits) <= set(stall.culprits) for f in findings)
    ]


def _last_moment(context: RuleContext) -> RuleContext:
    """The deployment just before it began to end."""
    deployment = context.now
    at = min(context.graph.ended_at, max(process.heartbeat for process in deployment.processes))
    living = tuple(
        process._replace(
            alive=True,
            marks=(),
            wait=context.graph.waits.get(process.name),
            broken_wait=None,
            progress=min(process.progress, process.heartbeat),
        )
        for process in deployment.processes
    )
    return RuleContext(replace(deployment, processes=living, taken=at), limits=context.limits)
