"""Puts readings, findings and evidence together as a Diagnosis."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stallscope import rules
from stallscope.evidence import stacks
from stallscope.model.blind_spots import BlindSpot, Unseen
from stallscope.model.diagnosis import (
    DeploymentReport,
    Diagnosis,
    PatchReport,
    ProcessEvidence,
    ProcessReport,
    StepReport,
)
from stallscope.model.evidence import Evidence
from stallscope.model.finding import Confidence, Finding, Status, in_order, worst
from stallscope.model.snapshot import COORDINATOR, Deployment, Membership, PatchState, Process
from stallscope.rules import coverage, messages, occupied, serving, whereabouts
from stallscope.vllm import exposure, known_bugs
from stallscope_probe.journal.codes import PatchReason

# A patch that is missing on one rank matters more than that it is on the others.
_PATCH_STATES = ("refused", "off", "applied", "not_needed")
_RECENT_STEPS = 32
_MAX_WAITS = 16
_NO_EVIDENCE = ProcessEvidence()


@dataclass(frozen=True)
class Assessment:
    context: rules.RuleContext
    findings: tuple[Finding, ...]
    status: Status
    evidence: Evidence
    activities: Mapping[str, str] | None = None
    """Only for a vLLM that has no probe, and so no counters."""
    held: tuple[Process, ...] = ()
    """The engines and workers of a hang that this very reading proves."""
    phase: str | None = None
    """As the rules judged it. If it is left out, they are asked."""
    replicas: Mapping[int, Status] = field(default_factory=dict)
    is_ready: bool | None = None
    """If it is left out, the status decides."""
    unready_replicas: tuple[int, ...] = ()
    confirmed: tuple[Process, ...] = ()


def assessment(context: rules.RuleContext, judged: rules.Judgement, evidence: Evidence) -> Assessment:
    taken = {name: (*(each.stack or ()), *(each.native_stack or ())) for name, each in evidence.processes.items()}
    findings = whereabouts.added_to(
        known_bugs.name(context.now, judged.findings, taken), context.now, evidence.processes, judged.replicas
    )
    same = ("held", "phase", "replicas", "is_ready", "unready_replicas", "confirmed")
    return Assessment(context, findings, judged.status, evidence, **{name: getattr(judged, name) for name in same})


def diagnosis(
    assessments: Sequence[Assessment],
    problems: Sequence[BlindSpot],
    taken: float,
    wall_offset: float,
    *,
    with_peers: bool = True,
) -> Diagnosis:
    """The worst deployment comes first, so that the first finding is the cause that matters most.

    `problems` keep the whole sidecar from seeing, so while there are any, it vouches for no deployment.
    """
    at_best = Status.UNKNOWN if problems else Status.HEALTHY
    ranked = sorted((_no_better_than(at_best, each) for each in assessments), key=_urgency)
    counted = [each for each in ranked if not each.context.now.succeeded] or ranked
    processes = tuple(report for each in ranked for report in _processes(each, wall_offset, with_peers))
    own = [(each, _blind_spots(each)) for each in ranked]
    spots = list(problems)
    for each, texts in own:
        prefix = f"{each.context.now.name}: " * (len(own) > 1)
        spots += (replace(spot, text=prefix + spot.text) for spot in texts)
    return Diagnosis(
        status=worst(each.status for each in counted),
        findings=tuple(finding for each in ranked for finding in each.findings),
        processes=processes,
        patches=tuple(patch for each in ranked for patch in patches(each.context.now)),
        blind_spots=tuple(spot.text for spot in spots),
        blind_spot_details=tuple(spots),
        deployments=tuple(_deployment(each, (*problems, *texts)) for each, texts in own),
        stack_groups=stacks.grouped(processes),
        taken=taken + wall_offset,
    )


def _no_better_than(status: Status, assessment: Assessment) -> Assessment:
    replicas = {number: worst((own, status)) for number, own in assessment.replicas.items()}
    return replace(assessment, status=worst((assessment.status, status)), replicas=replicas)


def _urgency(assessment: Assessment) -> tuple[bool, int, bool]:
    proved = any(finding.confidence is Confidence.PROVED for finding in assessment.findings)
    return assessment.context.now.succeeded, list(Status).index(assessment.status), not proved


def _phase(assessment: Assessment) -> str:
    return assessment.phase or rules.phase_of(assessment.context)


def _blind_spots(assessment: Assessment) -> tuple[BlindSpot, ...]:
    deployment = assessment.context.now
    has_ended = _phase(assessment) in ("stopping", "stopped")
    gaps = () if has_ended or assessment.activities is not None else coverage.gaps(deployment)
    return *gaps, *coverage.blind_spots(deployment), *_uneven_patches(deployment), *assessment.evidence.problems


def _deployment(assessment: Assessment, spots: tuple[BlindSpot, ...]) -> DeploymentReport:
    deployment = assessment.context.now
    identity = deployment.identity
    return DeploymentReport(
        name=deployment.name,
        status=assessment.status,
        phase=_phase(assessment),
        versions=identity.versions,
        config=identity.config,
        runner=identity.runner,
        blind_spots=tuple(spot.text for spot in spots),
        blind_spot_details=tuple(spots),
        nccl_ras=assessment.evidence.nccl_ras,
        run=deployment.shared_run,
        succeeded=deployment.succeeded,
        replaced_by=deployment.replaced_by,
        replicas=assessment.replicas,
        ready=_is_ready(assessment),
        unready_replicas=assessment.unready_replicas,
        canary=assessment.context.canary,
        known_bugs=exposure.of_deployment(deployment),
    )


def _is_ready(assessment: Assessment) -> bool:
    by_status = assessment.status not in serving.NEVER_READY
    return by_status if assessment.is_ready is None else assessment.is_ready


def _processes(assessment: Assessment, wall_offset: float, with_peers: bool) -> Iterator[ProcessReport]:
    deployment = assessment.context.now
    leaders: dict[tuple[str | None, str | None], int] = {}

    def peers(process: Process, side: Membership) -> tuple[str | None, str | None]:
        """While all moves, readings from two nodes are too far apart for their difference to mean anything."""
        return side.id, None if assessment.findings else process.origin

    shown = deployment.processes if with_peers else deployment.local
    compared = deployment.processes if assessment.findings else shown
    for process, side in ((each, side) for each in compared for side in each.groups if side.id):
        leaders[peers(process, side)] = max(side.issued, leaders.get(peers(process, side), 0))
    edges = assessment.context.graph.edges if with_peers else {}
    for process in shown:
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
            phase=occupied.phase(assessment.context, process),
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
            activity=messages.activity(process),
            waits_for=in_order(edge.target for edge in edges.get(process.name, ()))[:_MAX_WAITS],
            recent_steps=tuple(
                StepReport(step.serial, step.kind, step.opened + wall_offset, step.tokens, step.requests)
                for step in process.steps[-_RECENT_STEPS:]
            ),
            requests=process.backlog.requests if process.is_engine else None,
            oldest_request_seconds=process.backlog.oldest_seconds if process.is_engine else None,
            rpc=process.rpc,
            hot_path=None if process.observed else process.identity.hot_path,
            hand_overs={name: deployment.taken - since if since else 0.0 for name, since in process.hand_overs.items()},
            **vars(assessment.evidence.processes.get(process.name, _NO_EVIDENCE)),
        )
        if assessment.activities is not None:
            activity = assessment.activities.get(process.name, "")
            report = replace(report, steps={}, transfers={}, last_progress=None, activity=activity)
            report = replace(report, requests=None, oldest_request_seconds=None)
        yield report
    yield from _coordinator(deployment)


def _coordinator(deployment: Deployment) -> Iterator[ProcessReport]:
    """It has no journal. Its parent tells only whether it runs."""
    if parent := next((p for p in deployment.processes if p.alive and "coordinate" in p.hand_overs), None):
        yield ProcessReport(
            deployment=deployment.name,
            name=COORDINATOR,
            roles=("coordinator",),
            host=parent.identity.host,
            pid=parent.identity.coordinator_pid,
            peer=parent.origin,
            alive=parent.identity.coordinator_pid is not None,
            steps={"real": 0, "dummy": 0, "empty": 0},
            transfers={"sent": 0, "received": 0},
            activity=messages.coordinator_activity(parent),
        )


def _patch_states(deployment: Deployment) -> dict[str, dict[PatchState, list[str]]]:
    """By patch, the processes that have each state of it."""
    states: dict[str, dict[PatchState, list[str]]] = {}
    for process in deployment.core:
        for patch in process.identity.patches:
            states.setdefault(patch.id, {}).setdefault(patch, []).append(process.name)
    return states


def patches(deployment: Deployment) -> Iterator[PatchReport]:
    for by_state in _patch_states(deployment).values():
        first, *_ = ordered = sorted(by_state, key=lambda each: _PATCH_STATES.index(each.state))
        reason, code = first.reason, first.code
        if len({each.state for each in ordered}) > 1:
            told = (f"{each.state} on {messages.names(by_state[each])} ({each.reason})" for each in ordered)
            reason, code = f"uneven: {'; '.join(told)}", str(PatchReason.RANKS_DIFFER)
        yield PatchReport(deployment.name, first.id, first.state, reason, code)


def _uneven_patches(deployment: Deployment) -> Iterator[BlindSpot]:
    for patch, by_state in _patch_states(deployment).items():
        if len({each.state for each in by_state}) > 1:
            advice = "Give all of them the same vLLM and STALLSCOPE_PATCHES."
            yield Unseen.PATCHES_DIFFER.says(f"The ranks differ over the patch {patch}. {advice}")
