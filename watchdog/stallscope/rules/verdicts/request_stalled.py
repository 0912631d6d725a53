"""Some requests never move, though the scheduler runs and would serve others."""

from collections.abc import Iterator
from dataclasses import replace

from stallscope.model.finding import Verdict
from stallscope.model.snapshot import Process, StalledRequest
from stallscope.rules import causes, messages
from stallscope.rules.context import Cause, Effect, RuleContext

_MAX_LISTED = 32
# One or two lost requests on a quiet server say nothing about the next.
_LEAST_LOST_IN_A_ROW = 3


def find(context: RuleContext) -> Iterator[Cause]:
    found = [(request, engine) for engine in context.now.core for request in _stalled(context, engine)]
    if not found:
        return
    found.sort(key=lambda each: -each[0].still_seconds)
    first, engine = found[0]
    summary = f"Request {first.id} in {engine.name} has not moved for {first.still_seconds:.0f} s; it is {first.state}"
    if first.kv_connector:
        summary += f", and the KV connector is {first.kv_connector}"
    if len(found) > 1:
        summary += f". {messages.count(len(found) - 1, 'other request stands', 'other requests stand')} still too"
    engines = {engine.name: engine for _, engine in found}
    hangs = any(_loses_every_request(context, engine) for engine in engines.values())
    cause = causes.suspicion(
        context,
        Verdict.REQUEST_STALLED,
        Effect(drains=hangs, hangs=hangs, canary="request"),
        at=context.now.taken - first.still_seconds,
        summary=f"{summary}.",
        blamed=engines,
    )
    yield cause._replace(finding=replace(cause.finding, requests=tuple(each for each, _ in found[:_MAX_LISTED])))


def _loses_every_request(context: RuleContext, engine: Process) -> bool:
    """Whether several requests have come since its last token, and have all stood still for as long as a hang."""
    if (since := engine.backlog.starved_since) is None:
        return False
    later = [each for each in engine.backlog.stalled if each.age_seconds <= context.age(since)]
    return sum(each.still_seconds >= context.limits.hang_seconds for each in later) >= _LEAST_LOST_IN_A_ROW


def _stalled(context: RuleContext, engine: Process) -> list[StalledRequest]:
    if not engine.alive or not engine.backlog.stalled or "requests" in engine.blind:
        return []
    connector = str(engine.identity.config.get("kv_connector", "")) or None
    long_enough = (each for each in engine.backlog.stalled if each.still_seconds >= context.limits.stall_seconds)
    return [replace(each, kv_connector=connector) for each in long_enough]
