"""One cause gives one incident: this opens it, adds what follows, and closes it."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stallscope.incidents import record
from stallscope.incidents.event_log import log_event
from stallscope.incidents.store import IncidentStore
from stallscope.model.diagnosis import Diagnosis, Event, Incident
from stallscope.model.finding import Finding, Status, Verdict
from stallscope.model.snapshot import Deployment
from stallscope.rules.earlier import Carried, Recorded, Seen, carry_over, is_proof


@dataclass
class _Open:
    incident: Incident
    proofs: list[Seen]
    has_evidence: bool

    @property
    def cause(self) -> Seen:
        return _as_stored(self.incident.diagnosis)[0]


class IncidentTracker:
    def __init__(
        self,
        store: IncidentStore,
        journals: str | None = None,
        on_event: Callable[[Incident, Event], None] | None = None,
    ) -> None:
        """`journals` is the folder that is watched. Open incidents of other folders are left to their sidecars.

        `on_event` must not block.
        """
        self.store, self._journals, self._on_event = store, journals, on_event
        self.opened: Counter[tuple[str, Verdict]] = Counter()
        self.hangs: Counter[str] = Counter()
        self._open: dict[str, _Open] = {}
        for incident in (store.get(each.id) for each in reversed(store.summaries()) if each.closed is None):
            if incident and incident.diagnosis.findings and (not journals or incident.journals in (None, journals)):
                proofs = [seen for seen in _as_stored(incident.diagnosis) if is_proof(seen.finding)]
                has_stacks = any(process.stack for process in incident.diagnosis.processes)
                self._open[incident.run] = _Open(incident, proofs, has_stacks)
                store.in_use.add(incident.id)

    def open_incident(self, run: str) -> Incident | None:
        return case.incident if (case := self._open.get(run)) else None

    def has_closed(self, run: str, finding: Finding) -> bool:
        """Whether an incident that is closed already covers this finding about a run that has ended."""
        return any(
            any(event.process for event in each.events) or (finding.since is not None and each.closed >= finding.since)
            for each in self.store.summaries()
            if each.run == run and each.closed
        )

    def has_moved_on(self, deployment: Deployment) -> bool:
        """Whether it has served since its open incident was recorded."""
        case = self._open.get(deployment.run)
        return case is None or case.cause.is_left_behind(deployment)

    def recorded(self, run: str) -> Recorded:
        """What the rules need to know of the run's open incident."""
        return Recorded(case.cause, tuple(case.proofs)) if (case := self._open.get(run)) else Recorded()

    def settle(self, deployment: Deployment, findings: Sequence[Finding]) -> list[Finding]:
        """The findings to report, with those of the open incident. One that they show to be over is closed."""
        return self.keep(deployment, carry_over(self.recorded(deployment.run), deployment, findings))

    def keep(self, deployment: Deployment, carried: Carried) -> list[Finding]:
        """The same for findings that the rules have joined to the incident's already. Each gets the incident's id."""
        if carried.ends_incident:
            self.close(deployment.run, "the suspicion cleared")
        case, found = self._open.get(deployment.run), carried.findings
        if case:
            case.proofs = [seen for seen in found if is_proof(seen.finding)]
        incident_id = case.incident.id if case else _new_id() if found else None
        return [replace(seen.finding, deployment=deployment.name, incident=incident_id) for seen in found]

    def record(self, deployment: Deployment, diagnosis: Diagnosis, *, has_evidence: bool = True) -> None:
        """Opens the deployment's incident with this diagnosis of it, or adds to the one that is open.

        `has_evidence` says that the evidence for the diagnosis's cause is in, after which that cause stands.
        """
        case = self._open.get(deployment.run) or self._begin(deployment, diagnosis)
        stored = case.incident.diagnosis
        if case.has_evidence and (is_proof(stored.findings[0]) or not is_proof(diagnosis.findings[0])):
            stored = record.added_to(stored, diagnosis)
        else:
            stored, case.has_evidence = diagnosis, has_evidence
        cause = stored.findings[0]
        incident = replace(case.incident, verdict=cause.verdict, summary=cause.summary, diagnosis=stored)
        before = case.incident.diagnosis.status
        self._put(case, record.with_changes(incident, diagnosis))
        if diagnosis.status is Status.HUNG and before is not Status.HUNG:
            self.hangs[deployment.name] += 1
            _announce(logging.ERROR, "status_changed", case.incident, status=diagnosis.status, previous=before)

    def mark_terminated(self, run: str, reason: str = "") -> None:
        case = self._open[run]
        incident = record.with_event(case.incident, "terminating", detail=reason)
        self._put(case, replace(incident, terminated=incident.events[-1].time))

    def close(self, run: str, reason: str) -> None:
        if case := self._open.pop(run, None):
            incident = record.with_event(case.incident, "incident_closed", detail=reason)
            self._put(case, replace(incident, closed=incident.events[-1].time))
            self.store.in_use.discard(incident.id)
            _announce(logging.INFO, "incident_closed", incident, reason=reason)

    def close_restarted(self, deployments: Sequence[Deployment]) -> None:
        names = {deployment.name for deployment in deployments}
        self.close_absent(deployments, lambda run: self._open[run].incident.deployment not in names)

    def close_absent(self, deployments: Sequence[Deployment], may_be_there: Callable[[str], bool]) -> None:
        """Closes the incidents whose runs are not among these deployments, unless they may only be out of sight."""
        runs, names = {each.run for each in deployments}, {each.name for each in deployments}
        for run, case in list(self._open.items()):
            if run not in runs and not may_be_there(run):
                is_back = case.incident.deployment in names
                self.close(run, "the deployment was started again" if is_back else "the deployment is gone")

    def _begin(self, deployment: Deployment, diagnosis: Diagnosis) -> _Open:
        head, now = diagnosis.findings[0], time.time()
        incident = Incident(
            id=head.incident or _new_id(),
            verdict=head.verdict,
            deployment=deployment.name,
            run=deployment.run,
            summary=head.summary,
            opened=now,
            events=(Event(now, "incident_opened", diagnosis.status),),
            diagnosis=diagnosis,
            journals=self._journals,
            shared_run=deployment.shared_run,
        )
        proofs = [seen for seen in _as_stored(diagnosis) if is_proof(seen.finding)]
        case = self._open[deployment.run] = _Open(incident, proofs, has_evidence=False)
        self.store.in_use.add(incident.id)
        self.opened[deployment.name, head.verdict] += 1
        self.hangs[deployment.name] += diagnosis.status is Status.HUNG
        level = logging.ERROR if is_proof(head) else logging.WARNING
        _announce(level, "incident_opened", incident, status=diagnosis.status)
        self._tell(incident, incident.events)
        return case

    def _put(self, case: _Open, incident: Incident) -> None:
        known, case.incident = len(case.incident.events), incident
        self.store.put(incident)
        self._tell(incident, incident.events[known:])

    def _tell(self, incident: Incident, events: Sequence[Event]) -> None:
        if self._on_event:
            for event in events:
                self._on_event(incident, event)


def _as_stored(diagnosis: Diagnosis) -> list[Seen]:
    steps = {process.name: process.steps.get("real", 0) for process in diagnosis.processes}
    return [Seen(finding, steps) for finding in diagnosis.findings]


def _new_id() -> str:
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:6]}"


def _announce(level: int, event: str, incident: Incident, **extra: str) -> None:
    head = incident.diagnosis.findings[0]
    log_event(
        level,
        event,
        incident=incident.id,
        deployment=incident.deployment,
        verdict=head.verdict,
        confidence=head.confidence,
        culprits=head.culprits,
        known_bug=head.known_bug,
        summary=head.summary,
        **extra,
    )
