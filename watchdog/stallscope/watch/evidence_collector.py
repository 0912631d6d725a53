"""Gathers one incident's evidence in the background, and again when the incident changes."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from stallscope.background import in_background
from stallscope.evidence.gather import Notes, gather, native_stacks, ras
from stallscope.evidence.step_at_fault import of_divergence
from stallscope.model.diagnosis import Incident, ProcessEvidence
from stallscope.model.evidence import RAS, Evidence
from stallscope.model.finding import Finding, Status
from stallscope.model.snapshot import Deployment
from stallscope.peers.client import PeerClient
from stallscope.peers.evidence import remote_evidence


class Collected(NamedTuple):
    evidence: Evidence
    subject: tuple[object, ...] | None
    """The finding that this node's evidence was last gathered for."""

    def is_for(self, cause: Finding) -> bool:
        return self.subject == _subject(cause)


class EvidenceCollector:
    """One thread calls it. Each gathering thread only completes a future, and then calls `on_progress`."""

    def __init__(self, on_progress: Callable[[], None], resumed: Incident | None = None) -> None:
        evidence = _stored_evidence(resumed) if resumed else Evidence()
        has_stacks = any(each.stack for each in evidence.processes.values())
        self._on_progress = on_progress
        self._subject = _subject(resumed.diagnosis.findings[0]) if resumed and has_stacks else None
        self._earlier = Collected(evidence, self._subject)
        self._pending: Future[Collected] | None = None
        self._late_ras: Future[Evidence] | None = None
        self._has_native_stacks = self._has_hang_stacks = False
        self._peers_asked: set[str] = set()
        stored = (each.steps for each in (resumed.diagnosis.processes if resumed else ()) if not each.peer)
        self._steps_then = [steps.get("real", 0) + steps.get("dummy", 0) for steps in stored]

    @property
    def is_running(self) -> bool:
        return self._pending is not None and not self._pending.done()

    @property
    def collected(self) -> Collected:
        found, late = self._done, self._late_ras
        if late and late.done() and not found.evidence.nccl_ras:
            return found._replace(evidence=late.result().over(found.evidence))
        return found

    @property
    def _done(self) -> Collected:
        return self._pending.result() if self._pending and self._pending.done() else self._earlier

    def follow(
        self,
        deployment: Deployment,
        head: Finding,
        status: Status,
        notes: Mapping[str, Notes],
        clients: Mapping[str, PeerClient],
    ) -> None:
        """This node's evidence, then the other nodes', then native frames."""
        self._has_hang_stacks &= status is Status.HUNG
        if self.is_running:
            return
        if self._late_ras is None and self._done.evidence.sources_up.get(RAS) is False:
            # A kill does not wait for this answer.
            self._late_ras = in_background("ras", lambda: ras(deployment.local), on_error=Evidence())
        origins = {process.origin for process in deployment.processes} - self._peers_asked
        unasked = {name: client for name, client in clients.items() if name in origins}
        if self._subject != _subject(head):
            self._subject = _subject(head)
            self._peers_asked.clear()
            self._steps_then = _steps(deployment)
            self._start(lambda: gather(deployment, of_divergence(head), notes))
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
                    remote_evidence(deployment, None, clients)
                    .over(gather(deployment, None, notes))
                    .without_scheduler_outputs()
                )
            )
        elif not self._has_native_stacks:
            self._has_native_stacks = True
            self._start(lambda: native_stacks(deployment))

    def _start(self, collect: Callable[[], Evidence]) -> None:
        self._earlier = self._done
        evidence, subject = self._earlier.evidence, self._subject
        self._pending = in_background(
            "evidence", lambda: Collected(collect().over(evidence), subject), on_error=Collected(evidence, subject)
        )
        self._pending.add_done_callback(lambda _: self._on_progress())


def _steps(deployment: Deployment) -> list[int]:
    return [process.real_steps + process.dummy_steps for process in deployment.local]


def _subject(head: Finding) -> tuple[object, ...]:
    """A proof's evidence is of the moment that it was found; a suspicion's follows its suspects."""
    return (head.verdict,) if head.is_proof else (head.verdict, head.culprits)


def _stored_evidence(incident: Incident) -> Evidence:
    return Evidence(
        {
            process.name: ProcessEvidence(**{field: getattr(process, field) for field in vars(ProcessEvidence())})
            for process in incident.diagnosis.processes
        },
        nccl_ras=next((deployment.nccl_ras for deployment in incident.diagnosis.deployments), None),
    )
