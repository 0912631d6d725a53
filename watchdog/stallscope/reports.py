"""Copies assessments into a Diagnosis. It decides nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from stallscope.evidence import fingerprint, stacks, step_at_fault
from stallscope.model.blind_spots import BlindSpot
from stallscope.model.diagnosis import (
    DeploymentReport,
    Diagnosis,
    PatchReport,
    ProcessEvidence,
    ProcessReport,
    StepReport,
    counted,
)
from stallscope.model.finding import Finding, Status, in_order, worst
from stallscope.model.snapshot import COORDINATOR, Deployment, Membership, PatchState, Process
from stallscope.rules import Assessment, activity, messages
from stallscope.vllm import exposure
from stallscope_probe.journal.codes import PatchReason

# A patch that is missing on one rank matters more than that it is on the others.
_PATCH_STATES = ("refused", "off", "applied", "not_needed")
_RECENT_STEPS = 32
_MAX_WAITS = 16
_NO_EVIDENCE = ProcessEvidence()


def diagnosis(
    assessments: Sequence[Assessment],
    problems: Sequence[BlindSpot],
    taken: float,
    wall_offset: float,
    *,
    with_peers: bool = True,
    nothing_listens: bool = False,
) -> Diagnosis:
    """The worst deployment comes first, so that the first finding is the cause that matters most.

    `problems` keep the whole sidecar from seeing, so while there are any, it vouches for no deployment.
    """
    ranked = sorted((found.unvouched() if problems else found for found in assessments), key=_urgency)
    processes = tuple(report for found in ranked for report in _processes(found, wall_offset, with_peers))
    spots, deployments = list(problems), []
    for found in ranked:
        own = (*found.blind_spots, *found.context.evidence.problems)
        prefix = f"{found.context.now.name}: " * (len(ranked) > 1)
        spots += (replace(spot, text=prefix + spot.text) for spot in own)
        deployments.append(_deployment(found, (*problems, *own)))
    return Diagnosis(
        status=worst(deployment.status for deployment in counted(deployments)),
        ready=not nothing_listens and all(deployment.ready for deployment in counted(deployments)),
        findings=tuple(finding for found in ranked for finding in _findings(found)),
        processes=processes,
        patches=tuple(patch for found in ranked for patch in patches(found.context.now)),
        deployments=tuple(deployments),
        stack_groups=stacks.grouped(processes),
        taken=taken + wall_offset,
    ).with_blind_spots(spots)


def _urgency(assessment: Assessment) -> tuple[bool, int, bool]:
    return assessment.context.now.succeeded, list(Status).index(assessment.status), not assessment.is_proved


def _findings(assessment: Assessment) -> Iterator[Finding]:
    """A fingerprint must not change, so one that needs a culprit's stack waits until that has been asked for."""
    context = assessment.context
    for bare in assessment.findings:
        finding = step_at_fault.with_requests(bare, context.now, context.evidence.processes)
        awaited = (name for name in finding.culprits if name in context.now.by_name)
        is_gathered = assessment.activities is not None or all(name in context.evidence.processes for name in awaited)
        is_ready = is_gathered or not fingerprint.needs_stacks(finding)
        yield fingerprint.added_to(finding, context.evidence.processes) if is_ready else finding


def _deployment(assessment: Assessment, spots: tuple[BlindSpot, ...]) -> DeploymentReport:
    deployment = assessment.context.now
    identity = deployment.identity
    setups = filter(None, (process.identity.setup for process in deployment.processes))
    return DeploymentReport(
        name=deployment.name,
        status=assessment.status,
        phase=assessment.phase,
        versions=identity.versions,
        config=identity.config,
        runner=identity.runner,
        blind_spots=tuple(spot.text for spot in spots),
        blind_spot_details=spots,
        nccl_ras=assessment.context.evidence.nccl_ras,
        run=deployment.shared_run,
        succeeded=deployment.succeeded,
        replaced_by=deployment.replaced_by,
        replicas={number: state.status for number, state in assessment.replicas.items()},
        ready=assessment.state.is_ready,
        unready_replicas=tuple(number for number, state in assessment.replicas.items() if not state.is_ready),
        lost_replicas=tuple(sorted(deployment.lost_replicas)),
        canary=assessment.context.canary,
        known_bugs=exposure.of_deployment(deployment),
        setup=max(setups, key=lambda setup: len(setup.command), default=None),  # Ray's workers lack the command
    )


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
            node=process.identity.node,
            gpu_uuid=process.identity.gpu,
            gpu_name=process.identity.gpu_name,
            pid=process.pid or process.remote_pid,
            peer=process.origin,
            alive=process.alive,
            phase=activity.phase(process, deployment),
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
            rdma_errors=process.vitals.rdma_errors if process.vitals else {},
            last_progress=process.progress + wall_offset,
            activity=messages.doing(process, assessment.context.activities[process.name]),
            waits_for=in_order(edge.target for edge in edges.get(process.name, ()))[:_MAX_WAITS],
            recent_steps=tuple(
                StepReport(step.serial, step.kind, step.opened + wall_offset, step.tokens, step.requests)
                for step in process.steps[-_RECENT_STEPS:]
            ),
            requests=process.backlog.requests if process.is_engine else None,
            oldest_request_seconds=process.backlog.oldest_seconds if process.is_engine else None,
            rpc=process.rpc,
            hot_path=process.identity.hot_path,
            hand_overs={name: deployment.taken - since if since else 0.0 for name, since in process.hand_overs.items()},
            **vars(assessment.context.evidence.processes.get(process.name, _NO_EVIDENCE)),
        )
        if assessment.activities is not None:
            words = assessment.activities.get(process.name, "")
            report = replace(report, steps={}, transfers={}, last_progress=None, activity=words)
            report = replace(report, requests=None, oldest_request_seconds=None, hot_path=None)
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


def patches(deployment: Deployment) -> Iterator[PatchReport]:
    holders: dict[str, dict[PatchState, list[str]]] = {}
    for process in deployment.core:
        for patch in process.identity.patches:
            holders.setdefault(patch.id, {}).setdefault(patch, []).append(process.name)
    for by_state in holders.values():
        first, *_ = ordered = sorted(by_state, key=lambda patch: _PATCH_STATES.index(patch.state))
        reason, code = first.reason, first.code
        if len({patch.state for patch in ordered}) > 1:
            told = (f"{patch.state} on {messages.names(by_state[patch])} ({patch.reason})" for patch in ordered)
            reason, code = f"it differs between ranks: {'; '.join(told)}", str(PatchReason.RANKS_DIFFER)
        yield PatchReport(deployment.name, first.id, first.state, reason, code)
