"""One file for each verdict. A new one is added to `findings_of` or `suspicions` here."""

import math
from dataclasses import replace

from stallscope.model.finding import Finding, Verdict
from stallscope.rules.context import Cause, RuleContext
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
    stalls,
    startup_stalled,
    step_skew,
    straggler,
)


def findings_of(context: RuleContext) -> list[Finding]:
    """The cause first, then what followed from it."""
    divergences = [*collective_mismatch.find(context)]
    if context.period is None:  # only the probe counts steps
        divergences += (*step_skew.find(context), *left_out.find(context))
        divergences = divergences or [*crossed_groups.find(context)]
    # A deadlock never causes a divergence, though its last wait may have begun before one was seen.
    latest = max((cause.at for cause in divergences), default=-math.inf)
    deadlocks = [cause._replace(at=max(cause.at, latest)) for cause in deadlock.find(context)]
    causes = sorted([*divergences, *deadlocks, *rank_failed.find(context)], key=lambda cause: cause.at)
    findings = [cause.finding for cause in causes]
    if all(finding.outlived for finding in findings):
        return [*findings, *(cause.finding for cause in suspicions(context))]
    # Ranks that are out of step stay so, and hang on it sooner or later. Any other fault is over once it is outlived.
    head = next(finding for finding in findings if not finding.outlived or finding.verdict is Verdict.STEP_SKEW)
    return [finding if finding is head else _beneath(head, finding) for finding in findings]


def _beneath(head: Finding, finding: Finding) -> Finding:
    """A deadlock that follows from a fault has that fault's culprits."""
    if finding.verdict is not Verdict.DEADLOCK:
        return finding
    everyone = dict.fromkeys((*finding.culprits, *finding.waiting))
    return replace(finding, culprits=head.culprits, waiting=tuple(n for n in everyone if n not in head.culprits))


def suspicions(context: RuleContext) -> list[Cause]:
    if context.stopped_at < math.inf:
        return []
    stall = stalls.find(context)
    if context.now.is_starting:
        return [cause] if stall and (cause := startup_stalled.explain(context, stall)) else []
    coordinator = frontend_stalled.of_coordinator(context, stall.waiting if stall else ())
    if coordinator and frontend_stalled.needs_coordinator(context):  # it explains why the ranks wait
        return [coordinator]
    if stall and stall.holders:
        cause = outside_wait.explain(context, stall) or device_stalled.explain(context, stall)
        return [cause or rank_stalled.explain(context, stall)]
    if stall is None and (cause := device_stalled.explain(context, None)):
        return [cause]
    held = [*frontend_stalled.find(context), *engine_stalled.find(context)]
    return [*held, *([coordinator] if coordinator else []), *request_stalled.find(context), *straggler.find(context)]
