"""Gathers one incident's evidence in the background, and again when the incident changes."""

import logging
import threading
from collections.abc import Callable, Mapping

from stallscope.evidence.gather import Evidence, Notes, gather, native_stacks, steps_at_fault
from stallscope.model.diagnosis import Incident, ProcessEvidence
from stallscope.model.finding import Confidence, Finding, Status
from stallscope.model.snapshot import Deployment
from stallscope.sources.peers.link import Link
from stallscope.watch.peering import remote_evidence

log = logging.getLogger("stallscope")


class Inquiry:
    def __init__(self, on_progress: Callable[[], None], resumed: Incident | None = None) -> None:
        self.evidence = _stored_evidence(resumed) if resumed else Evidence()
        self._on_progress = on_progress
        self._thread: threading.Thread | None = None
        has_stacks = any(each.stack for each in self.evidence.processes.values())
        self._subject = _subject(resumed.diagnosis.findings[0]) if resumed and has_stacks else None
        self._gathered = self._subject
        self._has_native_stacks = self._has_hang_stacks = False
        self._peers_asked: set[str] = set()
        stored = (each.steps for each in (resumed.diagnosis.processes if resumed else ()) if not each.peer)
        self._steps_then = [steps.get("real", 0) + steps.get("dummy", 0) for steps in stored]

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def has_evidence_for(self, head: Finding) -> bool:
        """Whether this node's evidence is in."""
        return self._gathered == _subject(head)

    def follow(
        self,
        deployment: Deployment,
        head: Finding,
        status: Status,
        notes: Mapping[str, Notes],
        links: Mapping[str, Link],
    ) -> None:
        """This node's evidence, then the other nodes', then native frames."""
        self._has_hang_stacks &= status is Status.HUNG
        if self.is_running:
            return
        origins = {process.origin for process in deployment.processes} - self._peers_asked
        unasked = {name: link for name, link in links.items() if name in origins}
        if self._subject != _subject(head):
            self._subject = _subject(head)
            self._peers_asked.clear()
            self._steps_then = _steps(deployment)
            self._start(lambda: gather(deployment, steps_at_fault(head), notes))
        elif unasked:
            self._peers_asked.update(unasked)
            self._start(lambda: remote_evidence(deployment, head, unasked))
        elif status is not Status.HUNG or deployment.was_terminated:
            return
        elif not self._has_hang_stacks and self._steps_then != _steps(deployment):
            # A skew may be proved many steps before it hangs, and stacks from those steps show nothing.
            self._steps_then, self._has_hang_stacks = _steps(deployment), True
            self._start(
                lambda: (
                    remote_evidence(deployment, None, links)
                    .over(gather(deployment, None, notes))
                    .without_scheduler_outputs()
                )
            )
        elif not self._has_native_stacks:
            self._has_native_stacks = True
            self._start(lambda: native_stacks(deployment))

    def _start(self, collect: Callable[[], Evidence]) -> None:
        def run() -> None:
            try:
                self.evidence = collect().over(self.evidence)
            except Exception:
                log.exception("Gathering evidence failed. The finding stands; please report this.")
            self._gathered = self._subject
            self._on_progress()

        self._thread = threading.Thread(target=run, name="evidence", daemon=True)
        self._thread.start()


def _steps(deployment: Deployment) -> list[int]:
    return [process.real_steps + process.dummy_steps for process in deployment.local]


def _subject(head: Finding) -> tuple[object, ...]:
    """A proof's evidence is of the moment that it was found; a suspicion's follows its suspects."""
    return (head.verdict,) if head.confidence is Confidence.PROVED else (head.verdict, head.culprits)


def _stored_evidence(incident: Incident) -> Evidence:
    return Evidence(
        {
            process.name: ProcessEvidence(**{field: getattr(process, field) for field in vars(ProcessEvidence())})
            for process in incident.diagnosis.processes
        },
        nccl_ras=next((each.nccl_ras for each in incident.diagnosis.deployments), None),
    )
