"""`assess` decides what is wrong with a deployment, and what that means. It has no clock and no I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from stallscope.model.blind_spots import BlindSpot
from stallscope.model.canary import CanaryKind
from stallscope.model.finding import Finding, Status, worst
from stallscope.model.links import linked, linked_to
from stallscope.model.snapshot import Deployment, Process
from stallscope.rules import coverage, messages, open_incident, verdicts
from stallscope.rules.context import Cause, Effect, Limits, RuleContext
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
    state = state_of(context, _effects(context, causes, findings))
    replicas, phase = _replicas(context, findings, state), phase_of(context)

    is_proved = any(finding.holds_as_proof for finding in findings)
    suspected = [] if is_proved else [cause for cause in causes if cause.effect.canary]
    is_confirmed = state.status is Status.HUNG and context.canary is not None and context.canary.result == "unanswered"
    hung = [cause for cause in causes if cause.finding.holds_as_proof and cause.effect.hangs]
    if not is_proved:  # beside a proof, a suspicion is the incident's stored cause, which has been told in full
        has_healthy = any(replica.status is Status.HEALTHY for replica in replicas.values())
        findings = tuple(
            messages.with_details(f, deployment, context.evidence, names_replica=has_healthy) for f in findings
        )
    gaps = () if phase in ("stopping", "stopped") else coverage.gaps(deployment)
    return Assessment(
        context,
        findings,
        state,
        phase,
        replicas,
        blind_spots=(*gaps, *coverage.blind_spots(deployment)),
        joined=joined,
        held=tuple(process for process in _involved(deployment, hung) if process.is_worker or process.is_engine),
        confirmed=_involved(deployment, suspected) if is_confirmed else (),
        canary=suspected[0].effect.canary if suspected and takes_requests(context) else None,
    )


def _effects(context: RuleContext, causes: Sequence[Cause], findings: Sequence[Finding]) -> list[Effect]:
    """A finding that only the incident remembers has an effect too."""
    found = {cause.finding.subject for cause in causes}
    remembered = (verdicts.effect_of_remembered(context, f) for f in findings if f.subject not in found)
    return [*(cause.effect for cause in causes), *remembered]


def _replicas(context: RuleContext, findings: Sequence[Finding], whole: State) -> Mapping[int, State]:
    """DP replicas that share no group are each judged alone."""
    deployment = context.now
    states = dict.fromkeys(sorted({process.identity.replica for process in deployment.core}), whole)
    # vLLM ends every replica after one has crashed.
    if not findings or len(states) < 2 or whole.status is Status.CRASHED:
        return states
    parts = linked(deployment.core)
    front_ends = [process for process in deployment.processes if not process.is_worker and not process.is_engine]
    for part in parts if len(parts) == len(states) else ():
        own = replace(context, now=replace(deployment, processes=(*part, *front_ends)))
        proofs = [f for f in findings if f.is_proof and not own.now.by_name.keys().isdisjoint(f.culprits)]
        states[part[0].identity.replica] = state_of(own, _effects(own, verdicts.find(own), proofs))
    return states


def _involved(deployment: Deployment, causes: Sequence[Cause]) -> tuple[Process, ...]:
    """The processes that these findings name, and the engines and workers that work with them."""
    if not causes:
        return ()
    names = {name for cause in causes for name in (*cause.finding.culprits, *cause.finding.waiting)}
    front_ends = (p for p in deployment.processes if p.name in names and not (p.is_worker or p.is_engine))
    return (*(linked_to(deployment, names) or deployment.core), *front_ends)
