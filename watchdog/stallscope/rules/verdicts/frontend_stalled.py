"""An API server takes no request or passes no output on, or the DP coordinator is down."""

from collections.abc import Iterator

from stallscope.model.finding import Verdict
from stallscope.model.snapshot import COORDINATOR, ENGINE_GROUP, Process
from stallscope.rules import causes, hand_overs, messages
from stallscope.rules.context import Cause, RuleContext

_WHAT = {"accept": "its event loop is blocked", "deliver": "its engines' outputs wait, and it passes none on"}
_NOTICE_SECONDS = 1.0  # ranks may begin to wait for a coordinator this long before its parent's probe sees it down


def find(context: RuleContext) -> Iterator[Cause]:
    stuck = [(held, server) for server in api_servers(context) if (held := held_in(context, server))]
    if not stuck:
        return
    held, first = min(stuck, key=lambda each: each[0].since)
    names = [server.name for _, server in stuck]
    what = f"it {messages.activity(first)}" if first.is_stopped else held.what
    summary = (
        f"{messages.names(names)} {messages.agree(names, 'has', 'have')} served nothing for "
        f"{context.age(held.since):.0f} s: {what}."
    )
    if others := len(api_servers(context)) - len(stuck):
        summary += f" {messages.count(others, 'other API server still serves', 'other API servers still serve')}."
    yield causes.cause(context, Verdict.FRONTEND_STALLED, at=held.since, summary=summary, blamed=names)


def of_coordinator(context: RuleContext, waiting: tuple[str, ...]) -> Cause | None:
    since = coordinator_down_since(context)
    if since is None or context.age(since) < context.limits.stall_seconds - _NOTICE_SECONDS * bool(waiting):
        return None
    parent = next(process for process in context.now.processes if process.held_since("coordinate") == since)
    state = "dead" if parent.identity.coordinator_pid is None else "stopped"
    summary = f"{COORDINATOR} has been {state} for {context.age(since):.0f} s, " + (
        "so a request to idle replicas hangs: nothing wakes the others."
        if needs_coordinator(context)
        else "so requests are no longer balanced by load."
    )
    return causes.cause(
        context, Verdict.FRONTEND_STALLED, at=since, summary=summary, blamed=[COORDINATOR], waiting=waiting
    )


def coordinator_down_since(context: RuleContext) -> float | None:
    return min(filter(None, (p.held_since("coordinate") for p in context.now.processes if p.alive)), default=None)


def needs_coordinator(context: RuleContext) -> bool:
    """Replicas in lockstep do. Independent ones only share their load through it."""
    return any(side.name == ENGINE_GROUP for process in context.now.core for side in process.groups)


def api_servers(context: RuleContext) -> list[Process]:
    return [process for process in context.now.processes if process.alive and "accept" in process.hand_overs]


def held_in(context: RuleContext, server: Process) -> hand_overs.Held | None:
    return hand_overs.first_held(context, server, _WHAT) or hand_overs.silent(context, server)
