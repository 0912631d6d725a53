"""`assess` decides what is wrong with a deployment, and what that means. It has no clock and no I/O."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from stallscope.model.blind_spots import BlindSpot
from stallscope.model.canary import CanaryKind
from stallscope.model.finding import Finding, Status, worst
from stallscope.model.links import involved_in, linked
from stallscope.model.snapshot import Deployment, Process
from stallscope.rules import coverage, messages, open_incident, rescue, verdicts
from stallscope.rules.context import Cause, Limits, RuleContext
from stallscope.rules.rescue import Plan
from stallscope.rules.status import State, phase_of, state_of, takes_requests
from stallscope.vllm import known_bugs

__all__ = ["Assessment", "Limits", "RuleContext", "State", "assess"]


@dataclass(frozen=True)
class Assessment:
    """Everything that is decided about one deployment. Routes, metrics, reports and recovery only read it."""

    context: RuleContext
    findings: tuple[Finding, ...]
    """The cause that holds now comes first, then what followed from it, then proofs that the ranks have outlived."""
    state: State
    phase: str
    replicas: Mapping[int, State] = field(default_factory=dict)
    blind_spots: tuple[BlindSpot, ...] = ()
    joined: open_incident.Joined = open_incident.Joined()  # noqa: RUF009
    """How the findings relate to the deployment's open incident."""
    held: tuple[Process, ...] = ()
    """The engines and workers of a hang that this very reading proves."""
    confirmed: tuple[Process, ...] = ()
    """The processes of a suspected hang whose canary went unanswered."""
    canary: CanaryKind | None = None
    """The kind of canary that should be sent now, if any."""
    activities: Mapping[str, str] | None = None
    """What each process is doing, in words. Only a vLLM without the probe has it, in place of counters."""
    rescue: Plan = field(default_factory=Plan)

    @property
    def status(self) -> Status:
        return self.state.status

    @property
    def is_proved(self) -> bool:
        """Whether a proof holds now."""
        return any(finding.holds_as_proof for finding in self.findings)

    def unvouched(self) -> "Assessment":
        """The assessment for a sidecar that cannot see everything. A fault stands, but nothing is called healthy."""

        def capped(state: State) -> State:
            return state._replace(status=worst((state.status, Status.UNKNOWN)))

        return replace(self, state=capped(self.state), replicas={n: capped(own) for n, own in self.replicas.items()})

    def out_of_date(self) -> "Assessment":
        """The assessment for a sidecar that is stuck, which must neither vouch for a deployment nor drain it."""
        unknown = State(Status.UNKNOWN, is_ready=True)
        return replace(self, state=unknown, replicas=dict.fromkeys(self.replicas, unknown))


def assess(context: RuleContext, causes: Sequence[Cause] | None = None) -> Assessment:
    """`causes` stand in for those that the rules find in this reading."""
    deployment = context.now
    causes = verdicts.find(context) if causes is None else causes
    stacks = {name: (*(p.stack or ()), *(p.native_stack or ())) for name, p in context.evidence.processes.items()}
    named = known_bugs.name(deployment, open_incident.present_first([cause.finding for cause in causes]), stacks)
    joined = open_incident.join(context.incident, deployment, named)
    findings = tuple(remembered.finding for remembered in joined.findings)
    all_causes = _with_remembered(context, causes, findings)
    state = state_of(context, [cause.effect for cause in all_causes])
    replicas, phase = _replicas(context, findings, state), phase_of(context)

    is_proved = any(finding.holds_as_proof for finding in findings)
    suspected = [] if is_proved else [cause for cause in causes if cause.effect.canary]
    is_confirmed = state.status is Status.HUNG and context.canary is not None and context.canary.result == "unanswered"
    confirmed = involved_in(deployment, [cause.finding for cause in suspected]) if is_confirmed else ()
    hung = involved_in(deployment, [c.finding for c in causes if c.finding.holds_as_proof and c.effect.hangs])
    plan = rescue.plan(context, all_causes, state, replicas, confirmed)
    if not is_proved:  # beside a proof, a suspicion is the incident's stored cause, which has been told in full
        has_healthy = any(replica.status is Status.HEALTHY for replica in replicas.values())
        findings = tuple(
            messages.with_details(f, deployment, context.evidence, names_replica=has_healthy) for f in findings
        )
    gaps = () if phase in ("stopping", "stopped") else coverage.gaps(deployment)
    return Assessment(
        context,
        findings,
        rescue.state_under(plan, state, deployment),
        phase,
        dict(sorted({**replicas, **_retired_replicas(deployment)}.items())),
        blind_spots=(*gaps, *coverage.blind_spots(deployment)),
        joined=joined,
        held=tuple(process for process in hung if process.is_worker or process.is_engine),
        confirmed=confirmed,
        rescue=plan,
        canary=suspected[0].effect.canary if suspected and takes_requests(context) else None,
    )


def _with_remembered(context: RuleContext, causes: Sequence[Cause], findings: Sequence[Finding]) -> list[Cause]:
    """A finding that only the incident remembers has an effect too."""
    found = {cause.finding.subject for cause in causes}
    remembered = (finding for finding in findings if finding.subject not in found)
    return [*causes, *(Cause(math.inf, f, verdicts.effect_of_remembered(context, f)) for f in remembered)]


def _replicas(context: RuleContext, findings: Sequence[Finding], whole: State) -> Mapping[int, State]:
    """DP replicas that share no group are each judged alone."""
    deployment = context.now
    states = dict.fromkeys(sorted({process.identity.replica for process in deployment.core}), whole)
    is_at_fault = findings or (not whole.is_ready and takes_requests(context))
    # Without rescue, vLLM ends every replica after one has crashed.
    if not is_at_fault or len(states) < 2 or (whole.status is Status.CRASHED and not deployment.takes_orders):
        return states
    parts = linked(deployment.core)
    front_ends = [process for process in deployment.processes if not process.is_worker and not process.is_engine]
    for part in parts if len(parts) == len(states) else ():
        own = replace(context, now=replace(deployment, processes=(*part, *front_ends)))
        proofs = [f for f in findings if f.is_proof and not own.now.by_name.keys().isdisjoint(f.culprits)]
        effects = [cause.effect for cause in _with_remembered(own, verdicts.find(own), proofs)]
        states[part[0].identity.replica] = state_of(own, effects)
    return states


def _retired_replicas(deployment: Deployment) -> Mapping[int, State]:
    return {process.identity.replica: State(Status.CRASHED, False, True) for process in deployment.retired}
