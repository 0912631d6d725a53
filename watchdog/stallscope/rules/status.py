"""From the effects of the findings to a status, readiness and a phase. Nothing else decides these."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from stallscope.model.finding import Status
from stallscope.rules import activity, causes, coverage
from stallscope.rules.context import Effect, RuleContext

# An API server may take this long after its engines to listen. A server that is not uvicorn is never seen to listen.
_LISTENING_SECONDS = 30.0
# This is longer than a profiler pauses a process.
_STOPPED_SECONDS = 1.5


class State(NamedTuple):
    status: Status
    is_ready: bool
    """Whether it should be given new requests. A mistake here is cheap to undo, so a suspicion is enough."""
    is_down: bool = False
    """Whether a fault keeps it from serving. A start or a deliberate stop is no fault."""


def state_of(context: RuleContext, effects: Sequence[Effect]) -> State:
    if context.now.is_port_taken:
        return State(Status.UNKNOWN, is_ready=True)
    is_answered = context.canary is not None and context.canary.result == "answered"
    effects = [Effect(drains=False) if effect.canary and is_answered else effect for effect in effects]
    if any(effect.has_crashed for effect in effects):
        return State(Status.CRASHED, is_ready=False, is_down=True)
    if context.now.was_terminated or any(effect.hangs for effect in effects):
        return State(Status.HUNG, is_ready=False, is_down=True)
    status = Status.DEGRADED if effects else _without_finding(context)
    drains = any(effect.drains for effect in effects)
    is_down = drains or any(effect.is_on_trial for effect in effects)
    is_held = drains or (not is_answered and _waits_for_a_stopped_process(context))
    return State(status, not is_held and _listens(context), is_down)


def takes_requests(context: RuleContext) -> bool:
    """Whether the deployment is meant to answer now, so that a canary's silence would mean something."""
    is_resting = any(map(activity.is_resting, context.now.core))
    return _listens(context) and not is_resting


def phase_of(context: RuleContext) -> str:
    deployment = context.now
    if not any(process.alive for process in deployment.core or deployment.processes):
        return "stopped"
    if context.stopped_at < math.inf:
        return "stopping"
    order = ("loading", "compiling", "capturing", "sleeping", "serving")
    workers = [process for process in deployment.core if process.is_worker] or deployment.core
    phase = min((process.phase for process in workers), key=order.index, default="loading")
    if deployment.is_starting:
        return "loading" if phase == "serving" else phase
    passing = (found for p in deployment.core if (found := activity.phase(p, deployment)) != p.phase)
    return next((found for found in passing if found != "paused" or phase == "serving"), phase)


def _without_finding(context: RuleContext) -> Status:
    deployment = context.now
    if context.stopped_at < math.inf:
        # vLLM also shuts down after a crash, which a journal that is gone would have shown.
        was_asked = any(process.identity.root and process.mark("signal") for process in deployment.processes)
        return Status.UNKNOWN if context.may_lack_a_stop and not was_asked else Status.HEALTHY
    if next(coverage.gaps(deployment), None) or not deployment.is_alive:
        return Status.UNKNOWN
    return Status.STARTING if deployment.is_starting else Status.HEALTHY


def _waits_for_a_stopped_process(context: RuleContext) -> bool:
    """The kernel says that a stopped process is not merely slow, so there is no need to wait for a suspicion."""
    core = context.now.core
    is_stopped = any(p.alive and p.is_stopped and context.quiet_for(p) >= _STOPPED_SECONDS for p in core)
    return is_stopped and causes.longest_wait(context, core) >= _STOPPED_SECONDS


def _listens(context: RuleContext) -> bool:
    has_ended = context.stopped_at < math.inf or not context.now.is_alive
    return not (has_ended or context.now.is_starting or _has_yet_to_listen(context))


def _has_yet_to_listen(context: RuleContext) -> bool:
    deployment = context.now
    is_expected = any(process.alive and process.identity.port for process in deployment.processes)
    if not is_expected or any(process.real_steps for process in deployment.core):
        return False
    has_listened = any(process.identity.has_listened for process in deployment.processes)
    last_moved = max((process.progress for process in deployment.core), default=deployment.taken)
    places = (process.vitals.start_place for process in deployment.processes if process.vitals)
    is_still_at_it = any(place and not place.is_wait for place in places)
    has_uvicorn = any("accept" in process.hand_overs for process in deployment.processes)
    return not has_listened and (has_uvicorn or is_still_at_it or context.age(last_moved) < _LISTENING_SECONDS)
