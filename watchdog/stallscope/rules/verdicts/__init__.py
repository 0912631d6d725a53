"""One file for each verdict. A new suspicion is added to `SUSPICIONS`, and a new proof to `find`."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from stallscope.model.finding import Finding, Verdict
from stallscope.rules import causes, stalls, verdicts
from stallscope.rules.context import Cause, Effect, RuleContext
from stallscope.rules.verdicts import (
    collective_mismatch,
    crossed_groups,
    deadlock,
    device_stalled,
    engine_stalled,
    frontend_stalled,
    left_out,
    outside_wait,
    rank_failed,
    rank_stalled,
    request_stalled,
    requests_unanswered,
    startup_stalled,
    step_skew,
    straggler,
)

SUSPICIONS: tuple[Callable[[RuleContext], Iterable[Cause]], ...] = (
    frontend_stalled.find,
    engine_stalled.find,
    frontend_stalled.find_coordinator,
    request_stalled.find,
    straggler.find,
)
"""The rules for a deployment that runs and whose ranks do not stand still. The first finding is taken as the cause."""


def find(context: RuleContext) -> list[Cause]:
    """The cause comes first, then what followed from it."""
    divergences = [*collective_mismatch.find(context), *step_skew.find(context), *left_out.find(context)]
    return with_consequences(context, divergences or [*crossed_groups.find(context)], suspicions)


def with_consequences(
    context: RuleContext, divergences: Sequence[Cause], suspect: Callable[[RuleContext], list[Cause]]
) -> list[Cause]:
    """Adds the deadlocks and failures to these divergences, and the suspicions if no proof holds."""
    # A deadlock never causes a divergence, though its last wait may have begun before one was seen.
    latest = max((cause.at for cause in divergences), default=-math.inf)
    deadlocks = [cause._replace(at=max(cause.at, latest)) for cause in deadlock.find(context)]
    found = sorted([*divergences, *deadlocks, *rank_failed.find(context)], key=lambda cause: cause.at)
    if all(cause.finding.outlived for cause in found):
        return [*found, *suspect(context)]
    # Ranks that are out of step stay so, and hang on it sooner or later. Any other fault is over once it is outlived.
    head = next(c for c in found if not c.finding.outlived or c.finding.verdict is Verdict.STEP_SKEW)
    return [cause if cause is head else _beneath(head.finding, cause) for cause in found]


def _beneath(head: Finding, cause: Cause) -> Cause:
    """A deadlock that follows from a fault has that fault's culprits."""
    if (finding := cause.finding).verdict is not Verdict.DEADLOCK:
        return cause
    waiting = tuple(name for name in dict.fromkeys((*finding.culprits, *finding.waiting)) if name not in head.culprits)
    return cause._replace(finding=replace(finding, culprits=head.culprits, waiting=waiting))


def suspicions(context: RuleContext) -> list[Cause]:
    if context.stopped_at < math.inf:
        return []
    stall = stalls.find(context)
    if (stalled_start := startup_stalled.find(context, stall)) or context.now.is_starting:
        return [stalled_start] if stalled_start else []
    standstill = _standstill(context, stall)
    found = [standstill] if standstill else [cause for rule in SUSPICIONS for cause in rule(context)]
    if any(cause.effect.drains for cause in found):
        return found
    # Requests that get no answer are a finding even if no rule knows why. It comes first if it drains.
    return sorted([*found, *requests_unanswered.find(context)], key=lambda cause: not cause.effect.drains)


def _standstill(context: RuleContext, stall: stalls.Stall | None) -> Cause | None:
    """The one reason for which the ranks stand still, if they do."""
    for coordinator in frontend_stalled.find_coordinator(context, stall.waiting if stall else ()):
        if coordinator.effect.drains:
            return coordinator
    if stall is None:
        return device_stalled.explain(context, None)
    if not stall.holders:
        return None
    cause = outside_wait.explain(context, stall) or device_stalled.explain(context, stall)
    return cause or rank_stalled.explain(context, stall)


def effect_of_remembered(context: RuleContext, finding: Finding) -> Effect:
    """The effect of a finding that the open incident holds, and that this reading no longer shows."""
    if not finding.is_proof:
        return Effect(drains=False)
    return (rank_failed.effect if finding.verdict is Verdict.RANK_FAILED else causes.effect_of_proof)(context, finding)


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
