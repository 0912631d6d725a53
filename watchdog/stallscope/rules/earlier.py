"""Joins what the rules find now to what an open incident already holds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stallscope.model.finding import Confidence, Finding, Verdict
from stallscope.model.links import linked_to
from stallscope.model.snapshot import Deployment
from stallscope.rules.stops import RUN_AHEAD_STEPS


class Seen(NamedTuple):
    finding: Finding
    real_steps: Mapping[str, int]
    """Of each process, when the finding was last seen."""

    def is_left_behind(self, deployment: Deployment) -> bool:
        """Whether the ranks that it concerns have served since."""
        named = linked_to(deployment, (*self.finding.culprits, *self.finding.waiting)) or deployment.core
        return any(p.real_steps >= self.real_steps.get(p.name, p.real_steps) + RUN_AHEAD_STEPS for p in named)


class Recorded(NamedTuple):
    """What a deployment's open incident holds."""

    cause: Seen | None = None
    proofs: tuple[Seen, ...] = ()


class Carried(NamedTuple):
    findings: tuple[Seen, ...] = ()
    ends_incident: bool = False
    """The open incident's suspicion has cleared, and the findings belong to a new one."""


def carry_over(recorded: Recorded, deployment: Deployment, findings: Sequence[Finding]) -> Carried:
    is_over = recorded.cause is not None and _is_over(recorded.cause, deployment, findings)
    cause, proofs = Recorded() if is_over else recorded
    return Carried(tuple(_joined(cause.finding if cause else None, proofs, deployment, findings)), is_over)


def is_proof(finding: Finding) -> bool:
    return finding.confidence is Confidence.PROVED


def _is_over(suspicion: Seen, deployment: Deployment, findings: Sequence[Finding]) -> bool:
    """Whether the findings are about something new, and the suspicion cleared with no reading to show it."""
    if is_proof(suspicion.finding) or not findings or subject(findings[0]) == subject(suspicion.finding):
        return False
    return suspicion.finding.verdict is Verdict.STRAGGLER or suspicion.is_left_behind(deployment)


def _joined(
    cause: Finding | None, proofs: Sequence[Seen], deployment: Deployment, now: Sequence[Finding]
) -> list[Seen]:
    """The cause first. A proof outlasts the waits and records that it was drawn from."""
    steps, rest = {process.name: process.real_steps for process in deployment.core}, list(now)
    found: list[Seen] = []
    for seen in proofs:
        old, is_first = (
            seen.finding,
            all(_verdict_and_group(each.finding) != _verdict_and_group(seen.finding) for each in found),
        )
        alike = (new for new in rest if _verdict_and_group(new) == _verdict_and_group(old))
        # A proof at a later operation is a new finding, and does not make an outlived one count again.
        new = next((new for new in alike if _number(new) == _number(old) or not (is_first and old.outlived)), None)
        if new is None:
            found.append(seen._replace(finding=replace(old, outlived=old.outlived or seen.is_left_behind(deployment))))
            continue
        rest.remove(new)
        takes_over = _is_more_exact(new, old) or (not is_first and _number(new) != _number(old))
        found.append(Seen(new if takes_over else replace(old, outlived=new.outlived), steps))
    found += (Seen(new, steps) for new in rest if is_proof(new))
    if all(seen.finding.outlived for seen in found):
        found += (Seen(new, steps) for new in rest if not is_proof(new))
    if cause and not is_proof(cause) and found and is_proof(found[0].finding):
        # A divergence or a deadlock explains the stall that was suspected. A death or a timeout only ends it.
        is_explained = found[0].finding.verdict is not Verdict.RANK_FAILED
        return found if is_explained else [Seen(cause, steps), *found]
    if cause and not is_proof(cause) and deployment.was_terminated:  # our kill did not clear it
        return [Seen(cause, steps), *(seen for seen in found if subject(seen.finding) != subject(cause))]
    return found


def subject(finding: Finding) -> tuple[object, ...]:
    """What tells one finding of an incident from another."""
    return (
        (*_verdict_and_group(finding), _number(finding)) if is_proof(finding) else (finding.verdict, finding.culprits)
    )


def _verdict_and_group(finding: Finding) -> tuple[Verdict, str | None]:
    in_group = finding.divergence is not None and finding.verdict is not Verdict.DEADLOCK
    return finding.verdict, finding.divergence.group if in_group and finding.divergence else None


def _number(finding: Finding) -> int | None:
    return finding.divergence.number if finding.divergence else None


def _is_more_exact(new: Finding, old: Finding) -> bool:
    """More ranks may have reached the same divergence since, and made a majority; or a peer has sent history."""
    if new.divergence is None or old.divergence is None or new.divergence.number != old.divergence.number:
        return False
    reached = [sum(len(side.processes) for side in each.sides) for each in (new.divergence, old.divergence)]
    is_narrower = reached[0] == reached[1] and set(new.culprits) < set(old.culprits)
    return reached[0] > reached[1] or is_narrower or (new.known_bug is not None and old.known_bug is None)
