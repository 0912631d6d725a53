"""From findings to a status, and the deployment's phase. This alone decides that something is hung."""

import math
from collections.abc import Sequence

from stallscope.model.finding import Confidence, Finding, Status, Verdict
from stallscope.model.links import linked_to
from stallscope.model.observed import ObservedPeriod
from stallscope.model.snapshot import COORDINATOR, Process
from stallscope.rules import coverage, occupied, probeless
from stallscope.rules.context import Limits, RuleContext
from stallscope.rules.verdicts import engine_stalled, frontend_stalled, request_stalled
from stallscope.rules.waits import is_idle, owes_reply

_PROOF_HANG_SECONDS = 1.0


def status_of(context: RuleContext, findings: Sequence[Finding]) -> Status:
    deployment = context.now
    if not findings:
        return _without_finding(context)
    if _has_crashed(context, findings):
        return Status.CRASHED
    if context.period:
        seconds = _observed_still(context.period, context.limits)
        return Status.HUNG if seconds >= context.limits.hang_seconds else Status.DEGRADED
    if deployment.was_terminated or held_by_proof(context, findings):
        return Status.HUNG
    if context.canary and context.canary.result == "answered":
        return Status.DEGRADED
    present = [finding for finding in findings if not finding.outlived]
    is_suspicion = bool(present) and present[0].confidence is Confidence.SUSPECTED
    suspicions = (finding for finding in present if is_suspicion and finding.confidence is Confidence.SUSPECTED)
    return Status.HUNG if any(_stops_serving(context, finding) for finding in suspicions) else Status.DEGRADED


def held_by_proof(context: RuleContext, findings: Sequence[Finding]) -> list[Process]:
    """The engines and workers that are linked to a proof which still holds, once one of them has waited a while."""
    proofs = [finding for finding in findings if finding.confidence is Confidence.PROVED and not finding.outlived]
    if not proofs:
        return []
    names = {name for proof in proofs for name in (*proof.culprits, *proof.waiting)}
    involved = linked_to(context.now, names) if names else list(context.now.core)
    # After a death vLLM shuts down by itself, and is given the time to.
    is_crash = all(proof.verdict is Verdict.RANK_FAILED for proof in proofs) and _has_crashed(context, proofs)
    patience = context.limits.stall_seconds if is_crash else _PROOF_HANG_SECONDS
    return involved if longest_wait(context, involved) >= patience else []


def _without_finding(context: RuleContext) -> Status:
    deployment = context.now
    if context.period:
        if probeless.doubt(context):
            return Status.UNKNOWN
        is_starting = context.period.sampled_seconds and any(each.phase == "loading" for each in deployment.core)
        return Status.STARTING if is_starting else Status.HEALTHY
    if deployment.was_terminated:
        return Status.HUNG
    if context.stopped_at < math.inf:
        # vLLM also shuts down after a crash, which a journal that is gone would have shown.
        was_asked = any(process.identity.root and process.mark("signal") for process in deployment.processes)
        may_have_crashed = not was_asked and not deployment.is_alive and coverage.lacks_journals(deployment)
        return Status.UNKNOWN if may_have_crashed else Status.HEALTHY
    if next(coverage.gaps(deployment), None) or not deployment.is_alive:
        return Status.UNKNOWN
    return Status.STARTING if deployment.is_starting else Status.HEALTHY


def _observed_still(period: ObservedPeriod, limits: Limits) -> float:
    """Files do not say for how long, but people collect them of a server that they have given up on."""
    if period.unchanged_seconds is not None:
        return period.unchanged_seconds
    return max(period.sampled_seconds, limits.stall_seconds) if period.sampled_seconds else math.inf


def _has_crashed(context: RuleContext, findings: Sequence[Finding]) -> bool:
    if context.period:
        has_died = any(p.observed and p.observed.ending in ("died", "sizes_differ") for p in context.now.core)
        return has_died or (context.period.has_exited and findings[0].verdict is Verdict.RANK_FAILED)
    failures = [finding for finding in findings if finding.verdict is Verdict.RANK_FAILED]
    dead = [process for process in context.now.processes if not process.alive] if failures else []
    if context.now.was_terminated:  # what our own kill ended did not crash
        blamed = {name for failure in failures for name in failure.culprits}
        return any(p.name in blamed and not any(mark.by_sidecar for mark in p.marks) for p in dead)
    return bool(dead)


def longest_wait(context: RuleContext, processes: Sequence[Process]) -> float:
    """For a peer. An idle worker waits for none, and a busy one may be waiting where no hook sees it."""
    since = [
        process.wait.since if process.wait else process.progress
        for process in processes
        if process.alive and (process.wait or process.busy or process.device_is_behind)
        if not is_idle(process, process.wait) or owes_reply(process) or process.device_is_behind
    ]
    return context.age(min(since, default=context.now.taken))


def _stops_serving(context: RuleContext, finding: Finding) -> bool:
    """Whether a suspicion has come to mean that new requests get no answer, and will not."""
    named = [process for process in context.now.processes if process.alive and process.name in finding.culprits]
    if finding.verdict is Verdict.STRAGGLER:
        return False
    if finding.verdict is Verdict.RANK_STALLED and not finding.culprits:
        return False  # a worker that is out of sight may be hard at work
    if finding.verdict is Verdict.REQUEST_STALLED:
        return any(request_stalled.loses_every_request(context, engine) for engine in named)
    if COORDINATOR in finding.culprits:  # replicas that are kept busy never need to be woken
        since = frontend_stalled.coordinator_down_since(context) or context.now.taken
        still = context.age(max([since, *(process.progress for process in context.now.core)]))
        return frontend_stalled.needs_coordinator(context) and still >= context.limits.hang_seconds
    if finding.verdict is Verdict.FRONTEND_STALLED and len(named) < len(frontend_stalled.api_servers(context)):
        return False
    suspects = named if finding.culprits else [process for process in context.now.core if process.alive]
    signs = [
        max(process.vitals.last_work, _last_moved(context, finding, process)) if process.vitals else context.now.taken
        for process in suspects
    ]
    return context.age(max(signs, default=context.now.taken)) >= context.limits.hang_seconds


def _last_moved(context: RuleContext, finding: Finding, process: Process) -> float:
    if finding.verdict is Verdict.ENGINE_STALLED:  # its loop may turn all the while
        return stuck.since if (stuck := engine_stalled.stuck_in(context, process)) else 0
    if finding.verdict is Verdict.FRONTEND_STALLED:
        return held.since if (held := frontend_stalled.held_in(context, process)) else 0
    return max(process.progress, occupied.last_computed(context, process))


def phase_of(context: RuleContext) -> str:
    deployment = context.now
    if not any(process.alive for process in deployment.core or deployment.processes):
        return "stopped"
    if context.stopped_at < math.inf:
        return "stopping"
    order = ("loading", "compiling", "capturing", "sleeping", "serving")
    workers = [process for process in deployment.core if process.is_worker] or deployment.core
    phase = min((process.phase for process in workers), key=order.index, default="loading")
    if deployment.is_starting:
        return "loading" if phase == "serving" else phase
    passing = (each for process in deployment.core if (each := occupied.phase(context, process)) != process.phase)
    return next((each for each in passing if each != "paused" or phase == "serving"), phase)
