"""Puts readings, findings and evidence together as a Diagnosis."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from stallscope import rules
from stallscope.evidence import stacks
from stallscope.evidence.gather import Evidence
from stallscope.model.diagnosis import (
    DeploymentReport,
    Diagnosis,
    PatchReport,
    ProcessEvidence,
    ProcessReport,
    StepReport,
)
from stallscope.model.finding import Confidence, Finding, Status, in_order, worst
from stallscope.model.snapshot import Deployment, Membership, Process
from stallscope.rules import coverage, wording

# A patch that is missing on one rank matters more than that it is on the others.
_PATCH_STATES = ("refused", "off", "applied", "not_needed")
_RECENT_STEPS = 32
_MAX_WAITS = 16


@dataclass(frozen=True)
class Assessment:
    scene: rules.Scene
    findings: tuple[Finding, ...]
    status: Status
    evidence: Evidence
    activities: Mapping[str, str] | None = None
    """Only for a vLLM that has no probe, and so no counters."""
    held: tuple[Process, ...] = ()
    """The engines and workers of a hang that this very reading proves."""


def diagnosis(
    assessments: Sequence[Assessment], problems: Sequence[str], taken: float, wall_offset: float
) -> Diagnosis:
    """The worst deployment comes first, so that the first finding is the cause that matters most.

    `problems` keep the whole sidecar from seeing, so while there are any, it vouches for no deployment.
    """
    problems = [text.encode(errors="replace").decode() for text in problems]  # they may quote any file's name
    at_best = Status.UNKNOWN if problems else Status.HEALTHY
    ranked = sorted((replace(each, status=worst((each.status, at_best))) for each in assessments), key=_urgency)
    counted = [each for each in ranked if not each.scene.now.succeeded] or ranked
    processes = tuple(report for each in ranked for report in _processes(each, wall_offset))
    deployments = tuple(map(_deployment, ranked))
    named = len(deployments) > 1
    spots = (f"{each.name}: {text}" if named else text for each in deployments for text in each.blind_spots)
    return Diagnosis(
        status=worst(each.status for each in counted),
        findings=tuple(finding for each in ranked for finding in each.findings),
        processes=processes,
        patches=tuple(patch for each in ranked for patch in patches(each.scene.now)),
        blind_spots=(*problems, *spots),
        deployments=tuple(replace(each, blind_spots=(*problems, *each.blind_spots)) for each in deployments),
        stack_groups=stacks.grouped(processes),
        taken=taken + wall_offset,
    )


def _urgency(assessment: Assessment) -> tuple[bool, int, bool]:
    proved = any(finding.confidence is Confidence.PROVED for finding in assessment.findings)
    return assessment.scene.now.succeeded, list(Status).index(assessment.status), not proved


def _deployment(assessment: Assessment) -> DeploymentReport:
    deployment = assessment.scene.now
    phase = rules.phase_of(assessment.scene)
    gaps = () if phase in ("stopping", "stopped") or assessment.activities is not None else coverage.gaps(deployment)
    spots = (*gaps, *coverage.blind_spots(deployment), *_uneven_patches(deployment), *assessment.evidence.problems)
    identity = deployment.identity
    return DeploymentReport(
        name=deployment.name,
        status=assessment.status,
        phase=phase,
        versions=identity.versions,
        config=identity.config,
        runner=identity.runner,
        blind_spots=spots,
        nccl_ras=assessment.evidence.nccl_ras,
        run=deployment.shared_run,
        succeeded=deployment.succeeded,
        replaced_by=deployment.replaced_by,
    )


def _processes(assessment: Assessment, wall_offset: float) -> Iterator[ProcessReport]:
    deployment = assessment.scene.now
    leaders: dict[tuple[str | None, str | None], int] = {}

    def peers(process: Process, side: Membership) -> tuple[str | None, str | None]:
        """While all moves, readings from two nodes are too far apart for their difference to mean anything."""
        return side.id, None if assessment.findings else process.origin

    for process, side in (member for members in deployment.groups.values() for member in members):
        leaders[peers(process, side)] = max(side.issued, leaders.get(peers(process, side), 0))
    edges = assessment.scene.graph.edges
    for process in deployment.processes:
        collectives: dict[str, int] = {}
        lag: dict[str, int] = {}
        for side in process.groups:
            collectives[side.name] = collectives.get(side.name, 0) + side.issued
            lag[side.name] = max(lag.get(side.name, 0), leaders.get(peers(process, side), side.issued) - side.issued)
        report = ProcessReport(
            deployment=deployment.name,
            name=process.name,
            roles=process.identity.roles,
            host=process.identity.host,
            pid=process.pid or process.remote_pid,
            peer=process.origin,
            alive=process.alive,
            phase=process.phase,
            steps={"real": process.real_steps, "dummy": process.dummy_steps, "empty": process.empty_steps},
            collectives=collectives,
            transfers={
                direction: sum(end.passed for end in process.channels if not end.is_queue and end.writes == writes)
                for direction, writes in (("sent", True), ("received", False))
            },
            sequence_lag=lag,
            device_marks={"issued": process.device_issued, "finished": process.device_finished}
            if process.device_issued
            else None,
            last_progress=process.progress + wall_offset,
            activity=wording.activity(process),
            waits_for=in_order(edge.target for edge in edges.get(process.name, ()))[:_MAX_WAITS],
            recent_steps=tuple(
                StepReport(step.serial, step.kind, step.opened + wall_offset, step.tokens)
                for step in process.steps[-_RECENT_STEPS:]
            ),
            requests=process.backlog.requests if process.is_engine else None,
            oldest_request_seconds=process.backlog.oldest_seconds if process.is_engine else None,
            **vars(assessment.evidence.processes.get(process.name, ProcessEvidence())),
        )
        if assessment.activities is not None:
            activity = assessment.activities.get(process.name, "")
            report = replace(report, steps={}, transfers={}, last_progress=None, activity=activity)
            report = replace(report, requests=None, oldest_request_seconds=None)
        yield report


def _patch_states(deployment: Deployment) -> dict[str, dict[tuple[str, str], list[str]]]:
    states: dict[str, dict[tuple[str, str], list[str]]] = {}
    for process in deployment.core:
        for patch in process.identity.patches:
            states.setdefault(patch.id, {}).setdefault((patch.state, patch.reason), []).append(process.name)
    return states


def patches(deployment: Deployment) -> Iterator[PatchReport]:
    for patch, by_state in _patch_states(deployment).items():
        ordered = sorted(by_state, key=lambda each: _PATCH_STATES.index(each[0]))
        state, reason = ordered[0]
        if len({each for each, _ in ordered}) > 1:
            reason = "uneven: " + "; ".join(f"{s} on {wording.names(by_state[s, why])} ({why})" for s, why in ordered)
        yield PatchReport(deployment.name, patch, state, reason)


def _uneven_patches(deployment: Deployment) -> Iterator[str]:
    for patch, by_state in _patch_states(deployment).items():
        states = {state for state, _ in by_state}
        if len(states) > 1:
            yield f"The ranks differ over the patch {patch}. Give all of them the same vLLM and STALLSCOPE_PATCHES."
