"""What a sidecar would have suspected of a deployment that ended unseen, from the waits that its journals hold."""

from dataclasses import replace

from stallscope.model.finding import Finding, Verdict
from stallscope.rules import verdicts
from stallscope.rules.context import Cause, Effect, RuleContext


def stall_before_the_end(context: RuleContext) -> list[Cause]:
    """For a deployment that is first seen dead: a stall that preceded its end, unless a finding explains that stall."""
    findings = [cause.finding for cause in verdicts.find(context)]
    return [
        stall._replace(effect=Effect(drains=stall.effect.drains))
        for stall in verdicts.suspicions(_last_moment(context))
        if not any(_explains(finding, stall.finding) for finding in findings)
    ]


def _explains(finding: Finding, stall: Finding) -> bool:
    """A failure explains a stall only if it is that of the stall's own culprits."""
    return finding.verdict is not Verdict.RANK_FAILED or set() < set(finding.culprits) <= set(stall.culprits)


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
