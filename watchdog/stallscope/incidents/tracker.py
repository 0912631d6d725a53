"""Opens an incident for each cause, adds what follows, and closes it.

An incident that keeps its deployment from serving stays open, also through restarts, until the deployment serves again.
"""

import itertools
import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from stallscope.incidents import record
from stallscope.incidents.event_log import log_event
from stallscope.incidents.store import IncidentStore
from stallscope.model.diagnosis import Diagnosis, Event, Incident, IncidentSummary, Restart
from stallscope.model.finding import Finding, Status, Verdict
from stallscope.model.snapshot import Deployment
from stallscope.rules import Assessment
from stallscope.rules.open_incident import OpenIncident, Remembered

_GONE_SECONDS = 24 * 3600
"""A deployment that has not come back from an outage after this long is taken to have been removed."""


@dataclass
class _Open:
    incident: Incident
    has_evidence: bool
    cause: Remembered | None
    """The cause in the present start. None after a restart, until that start has a finding of its own."""


class IncidentTracker:
    def __init__(self, store: IncidentStore, journals: str | None = None) -> None:
        """`journals` is the folder that is watched. Open incidents of other folders are left to their sidecars."""
        self.store, self._journals = store, journals
        self.opened: Counter[tuple[str, Verdict]] = Counter()
        self.hangs: Counter[str] = Counter()
        self._open: dict[str, _Open] = {}
        self._outlived: dict[str, list[_Open]] = {}
        """By run, the open incidents of proofs that the ranks outlived before a later fault began."""
        self._proofs: dict[str, tuple[Remembered, ...]] = {}
        for incident in (store.get(listed.id) for listed in reversed(store.summaries()) if listed.closed is None):
            if incident and incident.diagnosis.findings and (not journals or incident.journals in (None, journals)):
                self._resume(incident)

    def open_incident(self, run: str) -> Incident | None:
        return case.incident if (case := self._open.get(run)) else None

    @property
    def down(self) -> list[Incident]:
        """The open incidents whose deployments have yet to serve again."""
        cases = itertools.chain(*self._outlived.values(), self._open.values())
        return [case.incident for case in cases if case.incident.down_since]

    def has_covered(self, run: str, finding: Finding) -> bool:
        """Whether an incident that is closed, or has gone on to a later start, covers this finding."""

        def covers_its_last_start(listed: IncidentSummary) -> bool:
            if not listed.closed or (listed.restarts and listed.restarts[-1].cause is None):
                return False
            if any(event.process for event in listed.events_of_start()):
                return True
            if finding.is_proof:  # the wall clock may have stepped, so it decides only for a suspicion
                return self.store.has_proof(listed.id)
            return finding.since is not None and listed.closed >= finding.since

        own = (listed for listed in self.store.summaries() if run in listed.runs)
        return any(run != listed.runs[-1] or covers_its_last_start(listed) for listed in own)

    def remembered(self, run: str) -> OpenIncident:
        """What the rules need to know of the run's open incident."""
        return OpenIncident(case.cause if (case := self._open.get(run)) else None, self._proofs.get(run, ()))

    def follow(self, assessment: Assessment) -> Assessment:
        """Finds the incident that each finding belongs to, and returns the findings with their incidents' ids."""
        run, joined = assessment.context.now.run, assessment.joined
        if joined.ends_incident:
            self._close(self._open.pop(run), "the suspected stall cleared")
        elif joined.is_later_fault:
            self._outlived.setdefault(run, []).append(self._open.pop(run))
        if not assessment.findings:
            return assessment
        head, earlier = assessment.findings[0], self._outlived.get(run, [])
        if run not in self._open and earlier:
            same = next((case for case in earlier if case.incident.diagnosis.findings[0].fault == head.fault), None)
            if resumed := same or (earlier[-1] if head.outlived else None):
                earlier.remove(resumed)
                self._open[run] = resumed
        self._proofs[run] = tuple(remembered for remembered in joined.findings if remembered.finding.is_proof)
        ids = {case.incident.diagnosis.findings[0].subject: case.incident.id for case in earlier}
        current = self._open[run].incident.id if run in self._open else _new_id()
        name = assessment.context.now.name
        # The cause keeps its fingerprint while its stacks or suspects change. Only a proof replaces a suspicion's.
        known = case.cause.finding if (case := self._open.get(run)) and case.cause else None
        kept = known.fingerprint if known and (known.is_proof or not head.is_proof) else None
        rest = (replace(f, deployment=name, incident=ids.get(f.subject, current)) for f in assessment.findings[1:])
        head = replace(head, deployment=name, incident=current, fingerprint=kept or head.fingerprint)
        return replace(assessment, findings=(head, *rest))

    def record(self, deployment: Deployment, diagnosis: Diagnosis, *, has_evidence: bool = True) -> None:
        """Opens the deployment's incident with this diagnosis of it, or adds to the one that is open.

        `has_evidence` says that the evidence for the diagnosis's cause is in, after which that cause stands.
        """
        case = self._open.get(deployment.run) or self._begin(deployment, diagnosis)
        incident, before = case.incident, case.incident.status
        stored = incident.diagnosis
        if incident.restarts:
            stored, case.cause = record.with_later_findings(stored, diagnosis), _remembered(diagnosis)[0]
            incident = record.with_failed_restart(incident, deployment.shared_run, diagnosis)
        else:
            if case.has_evidence and (stored.findings[0].is_proof or not diagnosis.findings[0].is_proof):
                stored = record.added_to(stored, diagnosis)
            else:
                stored, case.has_evidence = diagnosis, has_evidence
            case.cause = _remembered(stored)[0]
        cause = stored.findings[0]
        incident = replace(
            incident, verdict=cause.verdict, summary=cause.summary, fingerprint=cause.fingerprint, diagnosis=stored
        )
        self._put(case, record.with_changes(incident, diagnosis))
        if diagnosis.status is Status.HUNG and before is not Status.HUNG:
            self.hangs[deployment.name] += 1
            _announce(logging.ERROR, "status_changed", case.incident, status=diagnosis.status, previous=str(before))

    def set_down(self, run: str, is_down: bool) -> None:
        """Notes that the run's incident keeps it from serving, or that it has been seen to serve."""
        if (case := self._open.get(run)) and is_down != bool(case.incident.down_since):
            self._put(case, replace(case.incident, down_since=time.time() if is_down else None))

    def mark_terminated(self, run: str, reason: str = "") -> None:
        case = self._open[run]
        incident = record.with_event(case.incident, "terminating", detail=reason)
        self._put(case, replace(incident, terminated=incident.events[-1].time))

    def add_event(self, run: str, event: str, detail: str, requests: tuple[str, ...] = ()) -> None:
        if case := self._open.get(run):
            self._put(case, record.with_event(case.incident, event, detail=detail, requests=requests))

    def close(self, run: str, reason: str) -> None:
        """Closes the run's incidents, except one whose deployment has yet to serve again."""
        self._proofs.pop(run, None)
        for case in self._outlived.pop(run, ()):
            self._close(case, reason)
        if run in self._open and not self._open[run].incident.down_since:
            self._close(self._open.pop(run), reason)

    def hand_over_outage(self, deployment: Deployment, is_gone: Callable[[str], bool]) -> None:
        """If this is a new start of a deployment that is down, its incident goes on with this start."""
        for earlier, case in list(self._open.items()) if deployment.run not in self._open else ():
            incident = case.incident
            is_next = incident.deployment == deployment.name and deployment.run not in incident.runs
            if incident.down_since and is_next and is_gone(earlier):
                self.close(earlier, "the deployment was restarted")
                self._open[deployment.run] = self._open.pop(earlier)
                case.cause = None
                self._put(case, record.restarted(incident, Restart(deployment.run, deployment.shared_run)))
                return

    def close_gone(self, names: Collection[str], is_gone: Callable[[str], bool]) -> None:
        """Closes the incidents of runs that are gone. `names` are those of the deployments in sight."""
        for run, case in list(self._open.items()):
            if is_gone(run):
                is_back = case.incident.deployment in names
                last = case.incident.events[-1].time if case.incident.events else case.incident.opened
                if is_back or time.time() - last > _GONE_SECONDS:
                    self.set_down(run, False)
                self.close(run, "the deployment was restarted" if is_back else "the deployment is gone")

    def _resume(self, incident: Incident) -> None:
        run, found = incident.runs[-1], [] if incident.restarts else _remembered(incident.diagnosis)
        if incident.down_since is None and incident.status in (Status.HUNG, Status.CRASHED):
            incident = replace(incident, down_since=incident.stopped_serving)  # an earlier release stored it
        if run in self._open:
            self._outlived.setdefault(run, []).append(self._open[run])
        has_stacks = any(process.stack for process in incident.diagnosis.processes)
        self._open[run] = _Open(incident, has_stacks, found[0] if found else None)
        proofs = {known.finding.subject: known for known in (*self._proofs.get(run, ()), *found)}
        self._proofs[run] = tuple(known for known in proofs.values() if known.finding.is_proof)
        self.store.in_use.add(incident.id)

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
        case = self._open[deployment.run] = _Open(incident, has_evidence=False, cause=None)
        self.store.in_use.add(incident.id)
        self.opened[deployment.name, head.verdict] += 1
        self.hangs[deployment.name] += diagnosis.status is Status.HUNG
        _announce(
            logging.ERROR if head.is_proof else logging.WARNING, "incident_opened", incident, status=diagnosis.status
        )
        return case

    def _close(self, case: _Open, reason: str) -> None:
        incident = record.with_event(case.incident, "incident_closed", detail=reason)
        self._put(case, replace(incident, closed=incident.events[-1].time, down_since=None))
        self.store.in_use.discard(incident.id)
        _announce(logging.INFO, "incident_closed", incident, reason=reason)

    def _put(self, case: _Open, incident: Incident) -> None:
        case.incident = incident
        self.store.put(incident)


def _remembered(diagnosis: Diagnosis) -> list[Remembered]:
    steps = {process.name: process.steps.get("real", 0) for process in diagnosis.processes}
    return [Remembered(finding, steps) for finding in diagnosis.findings]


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
        fingerprint=head.fingerprint,
        summary=head.summary,
        **extra,
    )
