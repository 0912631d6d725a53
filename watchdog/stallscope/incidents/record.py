"""An incident is a record. Once it has its evidence, what happens later is only added to it."""

import time
from dataclasses import replace

from stallscope.evidence import stacks
from stallscope.model.diagnosis import Diagnosis, Event, Incident, ProcessEvidence, ProcessReport, Restart
from stallscope.model.finding import Status

# A deployment may go in and out of a hang, or fail to start, for months under one incident.
_MAX_FINDINGS = 16
_MAX_STATUS_CHANGES = 100
_MAX_BLIND_SPOTS = 64
_MAX_RESTARTS = 100


def added_to(stored: Diagnosis, now: Diagnosis) -> Diagnosis:
    """The stored cause and evidence, with the status of now, later findings, and evidence that was still lacking."""
    cause, *beneath = stored.findings
    if cause.is_proof and now.findings[0].subject == cause.subject:  # the same proof, perhaps with a majority by now
        cause = replace(now.findings[0], outlived=cause.outlived, deployment=cause.deployment)
    if cause.fingerprint is None and now.findings[0].subject == cause.subject:  # another node's stack has come
        cause = replace(cause, fingerprint=now.findings[0].fingerprint)
    if now.findings[0].subject == cause.subject:  # the requests of the step at fault come with the evidence
        cause = replace(cause, requests=stored.findings[0].requests or now.findings[0].requests)
    latest = {process.name: process for process in now.processes}
    processes = (
        *(_completed(process, latest.pop(process.name, process)) for process in stored.processes),
        *latest.values(),
    )
    ras = next((each.nccl_ras for each in now.deployments), None)
    canary = next((each.canary for each in now.deployments), None)
    details = dict.fromkeys((*stored.blind_spot_details, *now.blind_spot_details))
    return replace(
        with_later_findings(replace(stored, findings=(cause, *beneath)), now),
        processes=processes,
        stack_groups=stacks.grouped(processes),
        blind_spots=tuple(dict.fromkeys((*stored.blind_spots, *now.blind_spots)))[:_MAX_BLIND_SPOTS],
        blind_spot_details=tuple(details)[:_MAX_BLIND_SPOTS],
        deployments=tuple(
            replace(each, status=now.status, nccl_ras=each.nccl_ras or ras, canary=canary or each.canary)
            for each in stored.deployments
        ),
    )


def with_later_findings(stored: Diagnosis, now: Diagnosis) -> Diagnosis:
    known = {finding.subject for finding in stored.findings}
    later = (finding for finding in now.findings if finding.subject not in known)
    return replace(stored, status=now.status, findings=(*stored.findings, *later)[:_MAX_FINDINGS])


def restarted(incident: Incident, restart: Restart) -> Incident:
    """Past the limit, a new start takes the place of the last, so that a restart loop cannot fill the disk."""
    if len(incident.restarts) < _MAX_RESTARTS:
        return replace(with_event(incident, "restarted", Status.STARTING), restarts=(*incident.restarts, restart))
    return replace(incident, restarts=(*incident.restarts[:-1], restart))


def with_failed_restart(incident: Incident, shared_run: str, now: Diagnosis) -> Incident:
    """Notes why the latest start has failed too. Its evidence is not kept."""
    brief = replace(now.findings[0], divergence=None, advice="", known_bug_details=None, waiting=(), requests=())
    restart = Restart(incident.runs[-1], shared_run, brief, now.deployments[0].versions.get("vllm"))
    return replace(incident, restarts=(*incident.restarts[:-1], restart))


def _completed(stored: ProcessReport, now: ProcessReport) -> ProcessReport:
    lacking = {name: getattr(now, name) for name in vars(ProcessEvidence()) if getattr(stored, name) is None}
    return replace(stored, **lacking)


def with_event(
    incident: Incident, event: str, status: Status | None = None, detail: str = "", requests: tuple[str, ...] = ()
) -> Incident:
    added = Event(_next_time(incident), event, status, detail=detail, requests=requests)
    return replace(incident, events=(*incident.events, added))


def with_changes(incident: Incident, now: Diagnosis) -> Incident:
    """With an event for each process that has ended, and for a change of status."""
    listed = {event.process for event in incident.events_of_start()}
    ended = (process.name for process in now.processes if not process.alive and process.name not in listed)
    at = _next_time(incident)
    events = [*incident.events, *(Event(at, "process_ended", process=name) for name in ended)]
    changes = [index for index, event in enumerate(events) if event.status]
    if not changes or (events[changes[-1]].status is not now.status and len(changes) < _MAX_STATUS_CHANGES):
        present = next((finding.summary for finding in reversed(now.findings) if not finding.outlived), "")
        changes.append(len(events))
        events.append(Event(at, "status_changed", now.status, detail=present))
    # A skew may be proved many steps before it hangs, and the hang has stacks of its own.
    has_own_stacks = bool(now.stack_groups) and now.stack_groups != incident.diagnosis.stack_groups
    if has_own_stacks and events[changes[-1]].status is now.status is Status.HUNG:
        events[changes[-1]] = replace(events[changes[-1]], stack_groups=now.stack_groups)
    return replace(incident, events=tuple(events))


def _next_time(incident: Incident) -> float:
    """Events stay in order even if the clock steps back."""
    return max(time.time(), incident.events[-1].time if incident.events else incident.opened)
