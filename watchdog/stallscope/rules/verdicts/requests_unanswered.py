"""Requests get no answer, and no other rule can say why."""

from collections.abc import Iterator, Sequence

from stallscope.model.finding import Verdict
from stallscope.model.outcomes import RequestKind, Stage
from stallscope.model.snapshot import Process
from stallscope.rules import causes, messages
from stallscope.rules.context import Cause, RuleContext
from stallscope.rules.verdicts import request_waits
from stallscope.rules.verdicts.request_waits import Waited
from stallscope.vllm import frames

_KINDS = {
    RequestKind.ORDINARY: "Requests",
    RequestKind.GRAMMAR: "Requests for structured output",
    RequestKind.MEDIA: "Requests with media",
    RequestKind.LARGE: "Very large requests",
    RequestKind.TOOL: "Requests for the server's own tools",
    RequestKind.REMOTE_KV: "Requests with remote KV",
}
_STAGES = {
    Stage.PREPARING: "They are stuck in the API server, before any engine has them.",
    Stage.IN_ENGINE: "They were sent to an engine, and no token comes back.",
    Stage.ANSWERING: "The engine has produced their tokens, and the API server does not send them.",
}


def find(context: RuleContext) -> Iterator[Cause]:
    counters, waits = _count(context)
    if not (stuck := request_waits.stuck(context, waits)):
        return
    first, effect = min(stuck, key=lambda waited: waited.since), request_waits.effect(context, waits, counters)
    route = f" to {first.request.route}" if first.request.route else ""
    seconds = max(waited.until for waited in stuck) - first.since
    sentences = [
        f"{_KINDS[first.request.kind]}{route} have got no answer from {first.process.name} for {seconds:.0f} s.",
        _STAGES[first.request.stage],
        _blocked_pool(context, first.process),
        "Their clients have given up." * all(waited.request.given_up for waited in stuck),
        "Later requests have been answered." * _is_overtaken(first, counters),
    ]
    blamed = {waited.process.name for waited in stuck}
    summary = " ".join(filter(None, sentences))
    yield causes.suspicion(context, Verdict.REQUESTS_UNANSWERED, effect, at=first.since, summary=summary, blamed=blamed)


def _count(context: RuleContext) -> tuple[list[Process], list[Waited]]:
    """The API servers' count is the one that clients feel. The engines' stands in where that is lacking."""
    counting = [process for process in context.now.processes if process.alive and process.outcomes]
    servers = [process for process in counting if process.outcomes and process.outcomes.engines]
    engines = [process for process in counting if process not in servers]
    in_engines = request_waits.of(context, engines)
    # `request_stalled` tells of those. An API server cannot tell which of its requests they are.
    has_set_aside = any(waited.request.stage is Stage.SET_ASIDE for waited in in_engines)
    if not servers:
        return engines, [waited for waited in in_engines if waited.request.stage is not Stage.SET_ASIDE]

    known = len(engines) + sum(process.is_engine for process in context.now.retired)

    def is_for_us(waited: Waited) -> bool:
        """An engine that is out of sight may well be working on a request."""
        is_in_sight = waited.process.outcomes is not None and waited.process.outcomes.engines <= known
        return waited.request.stage is not Stage.IN_ENGINE or (is_in_sight and not has_set_aside)

    return servers, list(filter(is_for_us, request_waits.of(context, servers)))


def _is_overtaken(waited: Waited, counters: Sequence[Process]) -> bool:
    return any(process.outcomes and process.outcomes.answered_arrival > waited.since for process in counters)


def _blocked_pool(context: RuleContext, process: Process) -> str:
    if not process.outcomes or not (pool := process.outcomes.blocked_pool):
        return ""
    evidence = context.evidence.processes.get(process.name)
    site = frames.own_work(evidence.stack or ()) if evidence and evidence.stack_source == "probe" else ()
    return f"Its thread {pool.thread} is stuck in one job" + (f", in {messages.site(site)}." if site else ".")
