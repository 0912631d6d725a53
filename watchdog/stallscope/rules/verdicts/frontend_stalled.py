"""An API server takes no request or passes no output on, or the DP coordinator is down."""

from collections.abc import Iterator

from stallscope.model.finding import Verdict
from stallscope.model.snapshot import COORDINATOR, ENGINE_GROUP
from stallscope.rules import causes, messages, stalls
from stallscope.rules.context import Cause, Effect, RuleContext

_WHAT = {
    "accept": "its event loop is blocked",
    "deliver": "outputs from the engines are waiting, and it does not pass them on",
}
_NOTICE_SECONDS = 1.0  # ranks may begin to wait for a coordinator this long before its parent's probe sees it down


def find(context: RuleContext) -> Iterator[Cause]:
    servers = [process for process in context.now.processes if process.alive and "accept" in process.hand_overs]
    stuck = [
        (held, server)
        for server in servers
        if (held := stalls.held_hand_over(context, server, _WHAT) or stalls.frozen(context, server))
    ]
    if not stuck:
        return
    held, first = min(stuck, key=lambda pair: pair[0].since)
    names = [server.name for _, server in stuck]
    what = "it is stopped by a signal" if first.is_stopped else held.what
    summary = f"{messages.who(names, 'has')} served nothing for {context.age(held.since):.0f} s: {what}."
    effect = causes.effect_of_stall(context, servers, max(found.since for found, _ in stuck))
    if others := len(servers) - len(stuck):
        summary += f" {messages.count(others, 'other API server still serves', 'other API servers still serve')}."
        effect = Effect(drains=False, canary="forward")
    yield causes.suspicion(context, Verdict.FRONTEND_STALLED, effect, at=held.since, summary=summary, blamed=names)


def find_coordinator(context: RuleContext, waiting: tuple[str, ...] = ()) -> Iterator[Cause]:
    """Replicas in lockstep need the coordinator to wake them. Independent ones only share their load through it."""
    down = [(since, p) for p in context.now.processes if p.alive and (since := p.held_since("coordinate"))]
    if not down:
        return
    since, parent = min(down, key=lambda pair: pair[0])
    if context.age(since) < context.limits.stall_seconds - _NOTICE_SECONDS * bool(waiting):
        return
    is_needed = any(side.name == ENGINE_GROUP for process in context.now.core for side in process.groups)
    state = "dead" if parent.identity.coordinator_pid is None else "stopped"
    summary = f"{COORDINATOR} has been {state} for {context.age(since):.0f} s, " + (
        "so nothing wakes idle replicas, and a request that arrives while they are idle hangs."
        if is_needed
        else "so requests are no longer balanced by load."
    )
    # Replicas that are kept busy never need to be woken.
    still = context.age(max([since, *(process.progress for process in context.now.core)]))
    effect = Effect(drains=is_needed, hangs=is_needed and still >= context.limits.hang_seconds, canary="forward")
    yield causes.suspicion(
        context, Verdict.FRONTEND_STALLED, effect, at=since, summary=summary, blamed=[COORDINATOR], waiting=waiting
    )
