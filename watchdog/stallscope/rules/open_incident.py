"""Joins what the rules find now to what the deployment's open incident already holds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stallscope.model.finding import Finding, Verdict
from stallscope.model.links import linked_to
from stallscope.model.snapshot import Deployment
from stallscope.rules.stops import RUN_AHEAD_STEPS


class Remembered(NamedTuple):
    finding: Finding
    real_steps: Mapping[str, int]
    """The steps that each process had run when the finding was last seen."""

    def is_left_behind(self, deployment: Deployment) -> bool:
        """Whether the ranks that it concerns have served since."""
        named = linked_to(deployment, (*self.finding.culprits, *self.finding.waiting)) or deployment.core
        return any(p.real_steps >= self.real_steps.get(p.name, p.real_steps) + RUN_AHEAD_STEPS for p in named)


class OpenIncident(NamedTuple):
    cause: Remembered | None = None
    proofs: tuple[Remembered, ...] = ()
    """Every proof of this run. A proof outlasts the waits and records that it was drawn from."""


class Joined(NamedTuple):
    findings: tuple[Remembered, ...] = ()
    ends_incident: bool = False
    """The open incident's suspicion has cleared, and these findings are about something else."""
    is_later_fault: bool = False
    """The ranks have outlived the open incident's proof, and the first of these findings is another fault."""


def join(incident: OpenIncident, deployment: Deployment, findings: Sequence[Finding]) -> Joined:
    steps = {process.name: process.real_steps for process in deployment.core}
    found = _with_proofs(incident.proofs, deployment, findings, steps)
    by_finding = {id(remembered.finding): remembered for remembered in found}
    found = [by_finding[id(finding)] for finding in present_first([remembered.finding for remembered in found])]
    if incident.cause is None:
        return Joined(tuple(found))
    cause, head = incident.cause.finding, found[0].finding if found else None
    if cause.is_proof:
        is_outlived = all(other.outlived for other, _ in found if other.subject == cause.subject)
        is_later = head is not None and not head.outlived and is_outlived and head.fault != cause.fault
        return Joined(tuple(found), is_later_fault=is_later)

    if head and head.subject != cause.subject and not deployment.was_terminated:
        has_cleared = head.outlived or cause.verdict is Verdict.STRAGGLER or incident.cause.is_left_behind(deployment)
        alike = (other for other, _ in found if other.verdict is cause.verdict is not Verdict.STRAGGLER)
        goes_on = any(not set(other.culprits).isdisjoint(cause.culprits) for other in alike)
        if has_cleared and not goes_on:
            return Joined(tuple(found), ends_incident=True)
    # A divergence or a deadlock explains the stall that was suspected. A death, a timeout or our kill only ends it.
    is_failure = head is not None and head.holds_as_proof and head.verdict is Verdict.RANK_FAILED
    if is_failure or (deployment.was_terminated and not (head and head.holds_as_proof)):
        found = [Remembered(cause, steps), *(other for other in found if other.finding.subject != cause.subject)]
    return Joined(tuple(found))


def present_first(findings: Sequence[Finding]) -> list[Finding]:
    """Puts the outlived proofs last. Ranks that are out of step stay so, and so a skew explains a later proof."""
    is_proved = any(finding.holds_as_proof for finding in findings)
    return sorted(findings, key=lambda f: f.outlived and not (is_proved and f.verdict is Verdict.STEP_SKEW))


def _with_proofs(
    proofs: Sequence[Remembered], deployment: Deployment, now: Sequence[Finding], steps: Mapping[str, int]
) -> list[Remembered]:
    rest, found = list(now), list[Remembered]()
    for remembered in proofs:
        old = remembered.finding
        is_first = all(other.finding.kind != old.kind for other in found)
        alike = (new for new in rest if new.kind == old.kind)
        # A proof at a later operation is a new finding, and does not make an outlived one count again.
        new = next((new for new in alike if new.subject == old.subject or not (is_first and old.outlived)), None)
        if new is None:
            is_outlived = old.outlived or remembered.is_left_behind(deployment)
            found.append(remembered._replace(finding=replace(old, outlived=is_outlived)))
            continue
        rest.remove(new)
        takes_over = _is_more_exact(new, old) if new.subject == old.subject else not is_first
        found.append(Remembered(new if takes_over else replace(old, outlived=new.outlived), steps))
    found += (Remembered(new, steps) for new in rest if new.is_proof)
    if all(remembered.finding.outlived for remembered in found):
        found += (Remembered(new, steps) for new in rest if not new.is_proof)
    return found


def _is_more_exact(new: Finding, old: Finding) -> bool:
    """Since then, more ranks may have made a majority, a peer may have sent history, or stacks may have come."""
    if new.known_bug and not old.known_bug:
        return True
    if new.divergence is None or old.divergence is None:
        return not new.culprits  # the first death may have been seen a moment before all the others
    now, then = (sum(len(side.processes) for side in found.sides) for found in (new.divergence, old.divergence))
    return now > then or (now == then and set(new.culprits) < set(old.culprits))
