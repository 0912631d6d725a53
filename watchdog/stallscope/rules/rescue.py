"""What STALLSCOPE_ON_HANG=rescue should do about a deployment's faults, and the state that this leaves it in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stallscope.model.finding import Finding, Status
from stallscope.model.links import involved_in, linked
from stallscope.model.snapshot import Deployment, Process
from stallscope.rules.context import Cause, RuleContext
from stallscope.rules.status import State, takes_requests


@dataclass(frozen=True)
class Plan:
    """The fields that an `Order` also has mean the same here."""

    drains: bool = False
    fails: bool = False
    avoid: frozenset[int] = frozenset()
    leave: frozenset[int] = frozenset()
    lose: frozenset[int] = frozenset()
    has_spare: bool = False
    wrong_since: Mapping[int, float] = field(default_factory=dict)
    doomed: tuple[Process, ...] = ()
    """The processes to kill."""
    is_proved: bool = False

    @property
    def keeps_others(self) -> bool:
        """Some replicas are routed around, and the rest serve."""
        return bool(self.avoid)


def plan(
    context: RuleContext,
    causes: Sequence[Cause],
    whole: State,
    replicas: Mapping[int, State],
    confirmed: Sequence[Process],
) -> Plan:
    """There is no plan unless the deployment's API servers hold an order, which only a sidecar that rescues gives."""
    deployment = context.now
    if not deployment.takes_orders:
        return Plan()
    proofs = [cause for cause in causes if cause.finding.holds_as_proof or cause.effect.gives_wrong_answers]
    fatal = [c for c in proofs if c.effect.hangs or c.effect.gives_wrong_answers or c.effect.has_crashed]
    hung = involved_in(deployment, [c.finding for c in proofs if c.effect.hangs or c.effect.gives_wrong_answers])
    dead = involved_in(deployment, [cause.finding for cause in proofs if cause.effect.has_crashed])
    # An engine goes on serving after the death of a front end that was only its parent.
    beyond_help = (*hung, *confirmed, *(dead if any(not p.alive for p in deployment.core) else ()))
    lose = {process.identity.replica for process in beyond_help} | deployment.lost_replicas
    wrong_since = _wrong_since(deployment, fatal)
    is_proved = bool(hung) or not confirmed

    usable = {number for number, state in replicas.items() if state.is_ready} - lose
    can_route = _can_route(deployment, replicas) and all(p.is_worker or p.is_engine for p in beyond_help)
    if can_route and usable and (avoid := replicas.keys() - usable):
        return Plan(
            avoid=frozenset(avoid),
            leave=frozenset(number for number in avoid if replicas[number].is_down) | lose,
            lose=frozenset(lose),
            has_spare=len(usable) > 1 or bool(avoid - lose),
            wrong_since=wrong_since,
            doomed=tuple(process for process in deployment.core if process.identity.replica in lose),
            is_proved=is_proved,
        )
    fails = bool(beyond_help) or deployment.was_terminated
    return Plan(
        drains=not whole.is_ready and (whole.is_down or takes_requests(context)),
        fails=fails,
        lose=deployment.lost_replicas,
        has_spare=can_route and len(replicas) > 1 and not fails and context.stopped_at == math.inf,
        wrong_since=wrong_since if fails else {},
        doomed=tuple(process for process in hung if process.is_worker or process.is_engine) or tuple(confirmed),
        is_proved=is_proved,
    )


def state_under(plan: Plan, whole: State, deployment: Deployment) -> State:
    """A server that routes around some of its replicas still serves, though not at full strength."""
    if plan.keeps_others:
        return State(Status.DEGRADED if whole.is_down or plan.leave else whole.status, is_ready=True)
    is_weakened = deployment.lost_replicas and whole.is_ready and whole.status is Status.HEALTHY
    return whole._replace(status=Status.DEGRADED) if is_weakened else whole


def _can_route(deployment: Deployment, replicas: Mapping[int, State]) -> bool:
    states = (server.identity.rescue for server in deployment.api_servers)
    return all(state and state.routes for state in states) and len(linked(deployment.core)) == len(replicas)


def _wrong_since(deployment: Deployment, proofs: Sequence[Cause]) -> Mapping[int, float]:
    since: dict[int, float] = {}
    for at, finding, effect in proofs:
        workers = [process for process in involved_in(deployment, [finding]) if process.is_worker]
        if finding.kind[1] or effect.gives_wrong_answers:
            start = _start_of_divergence(finding, workers)
        elif finding.failure and finding.failure.ending == "raised" and len(workers) > 1:
            start = at if math.isfinite(at) else 0.0  # its next step may pair up with the step that its peers are in
        else:
            continue
        since |= {p.identity.replica: min(start, since.get(p.identity.replica, start)) for p in workers}
    return since


def _start_of_divergence(finding: Finding, workers: Sequence[Process]) -> float:
    """When the first step opened in which the ranks differ. If the journals no longer tell, any token may be wrong."""
    if (divergence := finding.divergence) is None:
        return 0.0
    serials = [side.step or 0 for side in divergence.sides]
    first = min([*serials, divergence.departure.step] if divergence.departure else serials)
    named = {name for side in divergence.sides for name in side.processes}
    steps = [process.step(first) for process in workers if process.name in named]
    return min((step.opened for step in steps if step), default=0.0)
