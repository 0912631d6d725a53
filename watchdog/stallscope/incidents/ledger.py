"""One cause gives one incident: this opens it, keeps its first proof at the head, and closes it."""

import json
import logging
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stallscope.incidents.store import IncidentStore
from stallscope.model.diagnosis import Diagnosis, Incident
from stallscope.model.finding import Confidence, Finding, Verdict
from stallscope.model.snapshot import Deployment

log = logging.getLogger("stallscope")


class Ledger:
    def __init__(self, store: IncidentStore) -> None:
        self.store = store
        self.opened: Counter[tuple[str, Verdict]] = Counter()
        still_open = (store.get(each.id) for each in store.summaries() if each.closed is None)
        self._open = {incident.run: incident for incident in still_open if incident}

    def open_incident(self, run: str) -> Incident | None:
        return self._open.get(run)

    def settle(self, deployment: Deployment, findings: Sequence[Finding]) -> list[Finding]:
        """The findings to report: a proof outlasts the waits and records that it was drawn from."""
        incident = self._open.get(deployment.run)
        stored = incident.diagnosis.findings if incident else ()
        settled = [finding for finding in stored if finding.confidence is Confidence.PROVED]
        for finding in findings:
            same = next((i for i, each in enumerate(settled) if _topic(each) == _topic(finding)), None)
            if same is not None:
                settled[same] = finding if _is_sharper(finding, settled[same]) else settled[same]
            elif finding.confidence is Confidence.PROVED or not any(f.confidence is Confidence.PROVED for f in settled):
                settled.append(finding)
        incident_id = incident.id if incident else _new_id() if settled else None
        return [replace(finding, deployment=deployment.name, incident=incident_id) for finding in settled]

    def record(self, deployment: Deployment, diagnosis: Diagnosis) -> None:
        """Opens the deployment's incident with this diagnosis of it, or updates the one that is open."""
        head, earlier = diagnosis.findings[0], self._open.get(deployment.run)
        incident = Incident(
            id=head.incident or _new_id(),
            verdict=head.verdict,
            deployment=deployment.name,
            run=deployment.run,
            summary=head.summary,
            opened=earlier.opened if earlier else time.time(),
            terminated=earlier.terminated if earlier else None,
            diagnosis=diagnosis,
        )
        self._open[deployment.run] = incident
        self.store.put(incident)
        if earlier is None:
            self.opened[deployment.name, head.verdict] += 1
            _announce(logging.ERROR if head.confidence is Confidence.PROVED else logging.WARNING, "opened", incident)

    def mark_terminated(self, run: str) -> None:
        self._open[run] = replace(self._open[run], terminated=time.time())
        self.store.put(self._open[run])

    def close(self, run: str, reason: str) -> None:
        if incident := self._open.pop(run, None):
            closed = replace(incident, closed=time.time())
            self.store.put(closed)
            _announce(logging.INFO, "closed", closed, reason=reason)

    def close_restarted(self, deployments: Sequence[Deployment]) -> None:
        current = {deployment.run for deployment in deployments}
        for run, incident in list(self._open.items()):
            if run not in current and any(each.name == incident.deployment and each.run > run for each in deployments):
                self.close(run, "the deployment was started again")


def _new_id() -> str:
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:6]}"


def _topic(finding: Finding) -> tuple[Verdict, str | None]:
    in_group = finding.divergence is not None and finding.verdict is not Verdict.DEADLOCK
    return finding.verdict, finding.divergence.group if in_group and finding.divergence else None


def _is_sharper(new: Finding, old: Finding) -> bool:
    """More ranks may have reached the same divergence since, and made a majority; or a peer has sent history."""
    if new.divergence is None or old.divergence is None or new.divergence.number != old.divergence.number:
        return False
    reached = [sum(len(side.processes) for side in each.sides) for each in (new.divergence, old.divergence)]
    is_narrower = reached[0] == reached[1] and set(new.culprits) < set(old.culprits)
    return reached[0] > reached[1] or is_narrower or (new.known_bug is not None and old.known_bug is None)


def _announce(level: int, event: str, incident: Incident, **extra: str) -> None:
    head = incident.diagnosis.findings[0]
    fields = {
        "event": f"incident_{event}",
        "incident": incident.id,
        "deployment": incident.deployment,
        "verdict": head.verdict,
        "confidence": head.confidence,
        "culprits": head.culprits,
        "known_bug": head.known_bug,
        "summary": head.summary,
    }
    log.log(level, "%s", json.dumps({**fields, **extra}))
