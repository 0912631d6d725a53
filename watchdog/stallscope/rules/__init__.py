"""`assess` decides what is wrong with a deployment, with or without the probe. It has no clock and no I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stallscope.model.blind_spots import Unseen
from stallscope.model.finding import Finding, Status
from stallscope.model.snapshot import Process
from stallscope.rules import earlier, probeless, replicas, serving
from stallscope.rules.context import Limits, RuleContext
from stallscope.rules.status import held_by_proof, phase_of, status_of
from stallscope.rules.verdicts import findings_of
from stallscope.vllm import known_bugs

__all__ = ["Judgement", "Limits", "RuleContext", "assess", "findings_of", "judge", "phase_of", "status_of"]


@dataclass(frozen=True)
class Judgement:
    findings: tuple[Finding, ...]
    """The cause first, then what followed from it."""
    status: Status
    phase: str
    carried: earlier.Carried
    """The findings as the deployment's incident is to keep them."""
    held: tuple[Process, ...] = ()
    """The engines and workers of a hang that this very reading proves."""
    doubt: Unseen | None = None
    """Without the probe: why the status is `unknown`."""
    replicas: Mapping[int, Status] = field(default_factory=dict)
    is_ready: bool = True
    unready_replicas: tuple[int, ...] = ()
    confirmed: tuple[Process, ...] = ()
    """The processes of a suspected hang whose canary went unanswered."""


def assess(context: RuleContext) -> Judgement:
    found = findings_of(context)
    if context.period:
        found = probeless.supported(context, found)
        if found and context.period.needs_second_round:
            return Judgement((), Status.UNKNOWN, phase_of(context), earlier.Carried(), doubt=Unseen.UNCONFIRMED)
    return judge(context, known_bugs.name(context.now, found))


def judge(context: RuleContext, found: Sequence[Finding]) -> Judgement:
    """The second half of `assess`: what these findings amount to, beside those of the open incident."""
    carried = earlier.carry_over(context.recorded, context.now, found)
    findings = tuple(seen.finding for seen in carried.findings)
    held = () if context.period else tuple(held_by_proof(context, found))
    doubt = probeless.doubt(context) if context.period and not findings else None
    status = status_of(context, findings)
    whole = replicas.State(status, serving.is_ready(context, findings, status))
    by_replica = replicas.states(context, findings, whole)
    return Judgement(
        findings,
        status,
        phase_of(context),
        carried,
        held,
        doubt,
        replicas={number: each.status for number, each in by_replica.items()},
        is_ready=whole.is_ready,
        unready_replicas=tuple(number for number, each in by_replica.items() if not each.is_ready),
        confirmed=tuple(serving.held_by_confirmed_suspicion(context, findings, status)),
    )
