"""Some requests never move, though the scheduler runs and would serve others."""

from collections.abc import Iterator
from dataclasses import replace

from stallscope.model.finding import Verdict
from stallscope.model.outcomes import Stage
from stallscope.model.snapshot import StalledRequest
from stallscope.rules import causes, messages
from stallscope.rules.context import Cause, RuleContext
from stallscope.rules.verdicts import request_waits
from stallscope.rules.verdicts.request_waits import Waited

_MAX_LISTED = 32


def find(context: RuleContext) -> Iterator[Cause]:
    counting = (engine for engine in context.now.core if engine.outcomes and engine.outcomes.unanswered)
    waits = {engine.name: request_waits.of(context, [engine], Stage.SET_ASIDE) for engine in counting}
    stuck = [waited for own in waits.values() for waited in request_waits.stuck(context, own)]
    if not stuck:
        return
    stuck.sort(key=lambda waited: (waited.request.given_up is not None, -waited.seconds))
    engines = {waited.process.name: waited.process for waited in stuck}
    effects = (request_waits.effect(context, waits[name], [engine]) for name, engine in engines.items())
    # A canary is a short local prompt, which the scheduler would not set aside.
    effect = max(effects, key=lambda effect: (effect.hangs, effect.drains, effect.is_on_trial))._replace(canary=None)
    requests = tuple(map(_listed, stuck[:_MAX_LISTED]))
    cause = causes.suspicion(
        context,
        Verdict.REQUEST_STALLED,
        effect,
        at=min(waited.since for waited in stuck),
        summary=_summary(stuck, requests[0]),
        blamed=engines,
    )
    yield cause._replace(finding=replace(cause.finding, requests=requests))


def _listed(waited: Waited) -> StalledRequest:
    request, connector = waited.request, str(waited.process.identity.config.get("kv_connector", "")) or None
    age = max(waited.until - request.arrived, waited.seconds)
    return StalledRequest(request.id, request.state, round(age, 1), round(waited.seconds, 1), connector)


def _summary(stuck: list[Waited], first: StalledRequest) -> str:
    where, seconds = f"Request {first.id} in {stuck[0].process.name}", f"{first.still_seconds:.0f} s"
    if stuck[0].request.given_up:
        summary = f"{where} had made no progress for {seconds} when its client gave up; it was {first.state}"
    else:
        summary = f"{where} has made no progress for {seconds}; it is {first.state}"
    if first.kv_connector:
        summary += f", and the KV connector is {first.kv_connector}"
    if standing := sum(waited.request.given_up is None for waited in stuck[1:]):
        summary += f". {messages.count(standing, 'other request is', 'other requests are')} stuck too"
    return f"{summary}."
