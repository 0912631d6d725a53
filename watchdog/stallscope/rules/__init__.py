"""From readings to findings. Pure: no clock and no I/O."""

import math
from collections.abc import Sequence
from dataclasses import replace

from stallscope.model.finding import Confidence, Finding, Status, Verdict
from stallscope.model.links import linked_to
from stallscope.model.snapshot import Process
from stallscope.rules import (
    collective_mismatch,
    coverage,
    deadlock,
    device_stalled,
    engine_stalled,
    left_out,
    post_mortem,
    rank_failed,
    rank_stalled,
    stalls,
    startup_stalled,
    step_skew,
    straggler,
)
from stallscope.rules.scene import Cause, Limits, Scene
from stallscope.rules.waits import is_idle, owes_reply

__all__ = ["Limits", "Scene", "findings_of", "held_by_proof", "phase_of", "stall_before_the_end", "status_of"]

_PROOF_HANG_SECONDS = 1.0


def findings_of(scene: Scene) -> list[Finding]:
    """The cause first, then what followed from it."""
    divergences = [*collective_mismatch.find(scene), *step_skew.find(scene), *left_out.find(scene)]
    # A deadlock never causes a divergence, though its last wait may have begun before one was seen.
    latest = max((cause.at for cause in divergences), default=-math.inf)
    deadlocks = [cause._replace(at=max(cause.at, latest)) for cause in deadlock.find(scene)]
    causes = sorted([*divergences, *deadlocks, *rank_failed.find(scene)], key=lambda cause: cause.at)
    findings = [cause.finding for cause in causes]
    if all(finding.outlived for finding in findings):
        return [*findings, *(cause.finding for cause in _suspicions(scene))]
    # Ranks that are out of step stay so, and hang on it sooner or later. Any other fault is over once it is outlived.
    head = next(finding for finding in findings if not finding.outlived or finding.verdict is Verdict.STEP_SKEW)
    return [finding if finding is head else _beneath(head, finding) for finding in findings]


def stall_before_the_end(scene: Scene, findings: Sequence[Finding]) -> list[Finding]:
    """For a deployment that is first seen dead: a stall that preceded its end, unless `findings` explain that stall."""
    stalls = [cause.finding for cause in _suspicions(post_mortem.last_moment(scene))]
    return [
        stall
        for stall in stalls
        if all(f.verdict is Verdict.RANK_FAILED and not set(f.culprits) <= set(stall.culprits) for f in findings)
    ]


def _beneath(head: Finding, finding: Finding) -> Finding:
    """A deadlock that follows from a fault has that fault's culprits."""
    if finding.verdict is not Verdict.DEADLOCK:
        return finding
    everyone = dict.fromkeys((*finding.culprits, *finding.waiting))
    return replace(finding, culprits=head.culprits, waiting=tuple(n for n in everyone if n not in head.culprits))


def _suspicions(scene: Scene) -> list[Cause]:
    if scene.stopped_at < math.inf:
        return []
    stall = stalls.find(scene)
    if scene.now.is_starting:
        return [cause] if stall and (cause := startup_stalled.explain(scene, stall)) else []
    if cause := device_stalled.explain(scene, stall):
        return [cause]
    if stall:
        return [rank_stalled.explain(scene, stall)]
    return [*engine_stalled.find(scene), *straggler.find(scene)]


def status_of(scene: Scene, findings: Sequence[Finding]) -> Status:
    deployment = scene.now
    if not findings:
        if scene.stopped_at < math.inf:
            return Status.HEALTHY
        if next(coverage.gaps(deployment), None) or not deployment.is_alive:
            return Status.UNKNOWN
        return Status.STARTING if deployment.is_starting else Status.HEALTHY
    if _has_crashed(scene, findings):
        return Status.CRASHED
    if deployment.was_terminated or held_by_proof(scene, findings):
        return Status.HUNG
    present = [finding for finding in findings if not finding.outlived]
    is_suspicion = bool(present) and present[0].confidence is Confidence.SUSPECTED
    return Status.HUNG if is_suspicion and _shows_no_work(scene, present[0]) else Status.DEGRADED


def held_by_proof(scene: Scene, findings: Sequence[Finding]) -> list[Process]:
    """The engines and workers that are linked to a proof which still holds, once one of them has waited a while."""
    proofs = [finding for finding in findings if finding.confidence is Confidence.PROVED and not finding.outlived]
    if not proofs:
        return []
    names = {name for proof in proofs for name in (*proof.culprits, *proof.waiting)}
    involved = linked_to(scene.now, names) if names else list(scene.now.core)
    # After a death vLLM shuts down by itself, and is given the time to.
    is_crash = all(proof.verdict is Verdict.RANK_FAILED for proof in proofs) and _has_crashed(scene, proofs)
    patience = scene.limits.stall_seconds if is_crash else _PROOF_HANG_SECONDS
    return involved if _longest_wait(scene, involved) >= patience else []


def _has_crashed(scene: Scene, findings: Sequence[Finding]) -> bool:
    failures = [finding for finding in findings if finding.verdict is Verdict.RANK_FAILED]
    dead = [process for process in scene.now.processes if not process.alive] if failures else []
    if scene.now.was_terminated:  # what our own kill ended did not crash
        blamed = {name for failure in failures for name in failure.culprits}
        return any(p.name in blamed and not any(mark.by_sidecar for mark in p.marks) for p in dead)
    return bool(dead)


def _longest_wait(scene: Scene, processes: Sequence[Process]) -> float:
    """For a peer. An idle worker waits for none, and a busy one may be waiting where no hook sees it."""
    since = [
        process.wait.since if process.wait else process.progress
        for process in processes
        if process.alive and (process.wait or process.busy or process.device_is_behind)
        if not is_idle(process, process.wait) or owes_reply(process) or process.device_is_behind
    ]
    return scene.age(min(since, default=scene.now.taken))


def _shows_no_work(scene: Scene, finding: Finding) -> bool:
    if finding.verdict is Verdict.STRAGGLER:
        return False
    suspects = [p for p in scene.now.core if p.alive and (p.name in finding.culprits or not finding.culprits)]
    starving = finding.verdict is Verdict.ENGINE_STALLED  # its loop may turn all the while
    signs = [
        max(
            process.vitals.last_work,
            (engine_stalled.starved_since(scene, process) or 0) if starving else process.progress,
        )
        if process.vitals
        else scene.now.taken
        for process in suspects
    ]
    return scene.age(max(signs, default=scene.now.taken)) >= scene.limits.hang_seconds


def phase_of(scene: Scene) -> str:
    deployment = scene.now
    if not any(process.alive for process in deployment.core or deployment.processes):
        return "stopped"
    if scene.stopped_at < math.inf:
        return "stopping"
    order = ("loading", "compiling", "capturing", "sleeping", "serving")
    workers = [process for process in deployment.core if process.is_worker] or deployment.core
    phase = min((process.phase for process in workers), key=order.index, default="loading")
    return "loading" if deployment.is_starting and phase == "serving" else phase
