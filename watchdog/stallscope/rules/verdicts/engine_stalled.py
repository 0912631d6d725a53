"""Requests or RPCs wait, and no token is scheduled for them."""

from collections.abc import Iterator

from stallscope.model.finding import Verdict
from stallscope.model.snapshot import Process
from stallscope.rules import causes, messages
from stallscope.rules.context import Cause, RuleContext


def find(context: RuleContext) -> Iterator[Cause]:
    starved = [(since, engine) for engine in context.now.core if (since := starved_since(context, engine))]
    if not starved:
        return
    since, engine = min(starved, key=lambda each: each[0])
    backlog = engine.backlog
    summary = (
        f"{engine.name} has scheduled no token for {context.age(since):.0f} s, "
        f"with {messages.count(backlog.requests, 'request')} unfinished."
    )
    if backlog.remote_kv:
        summary += f" {backlog.remote_kv} of them {'waits' if backlog.remote_kv == 1 else 'wait'} for remote KV."
    blamed = [each.name for _, each in starved]
    yield causes.cause(context, Verdict.ENGINE_STALLED, at=since, summary=summary, blamed=blamed)


def starved_since(context: RuleContext, engine: Process) -> float | None:
    since = engine.backlog.starved_since
    if since is None or not engine.alive or engine.is_stopped or "scheduler" in engine.blind:
        return None
    workers = [p for p in context.now.core if p.is_worker and p.identity.replica == engine.identity.replica]
    # A long step is not starvation, and neither is sleep.
    if any(worker.phase != "serving" or _is_in_real_step(context, worker) for worker in workers):
        return None
    # The engine counts from when that step was scheduled, and its backlog may date from before the step's end.
    since = max([since, *(worker.left_real_step for worker in workers)])
    if context.age(since) < context.limits.stall_seconds:
        return None
    # A script may leave requests in its engine for as long as it likes without stepping it.
    earlier = context.before.by_name.get(engine.name) if context.before else None
    is_stepped = earlier is not None and earlier.backlog.schedules < engine.backlog.schedules
    return since if engine.identity.has_loop or is_stepped else None


def _is_in_real_step(context: RuleContext, worker: Process) -> bool:
    """Whether the worker is still at a real step. Empty and dummy steps go on around a starving scheduler."""
    step = worker.steps[-1] if worker.steps else None
    is_working = worker.busy or context.age(worker.progress) < context.limits.stall_seconds
    return step is not None and step.kind == "real" and not step.empty_steps and is_working
