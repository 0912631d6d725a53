"""An engine takes no request in, gives its requests no new token, or sends no output back."""

from collections.abc import Iterator

from stallscope.model.finding import Verdict
from stallscope.model.snapshot import Process
from stallscope.rules import causes, messages, stalls
from stallscope.rules.context import Cause, RuleContext
from stallscope.rules.stalls import Held

_THREADS = {"receive": "its input thread is stuck or has exited", "send": "its output thread is stuck or has exited"}
_LOOP = {"admit": "requests are waiting, and its main loop does not pass them to the scheduler"}


def find(context: RuleContext) -> Iterator[Cause]:
    stuck = [(found, engine) for engine in context.now.core if (found := _stuck_in(context, engine))]
    if stuck:
        first, blamed = min(found for found, _ in stuck), [engine.name for _, engine in stuck]
        latest = max(found.since for found, _ in stuck)
        effect = causes.effect_of_stall(context, [engine for _, engine in stuck], latest, canary="request")
        if any(engine.backlog.remote_kv for _, engine in stuck):  # a local prompt says nothing about remote KV
            effect = effect._replace(canary=None)
        yield causes.suspicion(
            context, Verdict.ENGINE_STALLED, effect, at=first.since, summary=first.what, blamed=blamed
        )


def _stuck_in(context: RuleContext, engine: Process) -> Held | None:
    if not engine.is_engine or not engine.alive or engine.is_stopped:
        return None
    return (
        _held(context, engine, stalls.held_hand_over(context, engine, _THREADS))
        or _starved(context, engine)
        or _thrashing(context, engine)
        or _held(context, engine, _loop_held(context, engine))
    )


def _held(context: RuleContext, engine: Process, held: Held | None) -> Held | None:
    if held is None:
        return None
    return Held(held.since, f"{engine.name} has held up requests for {context.age(held.since):.0f} s: {held.what}.")


def _loop_held(context: RuleContext, engine: Process) -> Held | None:
    """New requests wait through a long step as a matter of course, so all of the replica must be at rest."""
    held = stalls.held_hand_over(context, engine, _LOOP) or stalls.frozen(context, engine)
    if held is None:
        return None
    replica = [process for process in context.now.core if process.identity.replica == engine.identity.replica]
    is_at_rest = all(
        process.phase == "serving"
        and not (context.activities[process.name].has_step or process.task_since)
        and context.quiet_for(process) >= context.limits.stall_seconds
        for process in replica
    )
    return held if is_at_rest and engine.wait is None else None


def _thrashing(context: RuleContext, engine: Process) -> Held | None:
    since = engine.backlog.thrashing_since
    if since is None or min(context.now.taken, engine.heartbeat) - since < context.limits.stall_seconds:
        return None
    return Held(
        since,
        f"{engine.name} has only preempted and recomputed for {context.age(since):.0f} s, and none of its "
        f"{messages.count(engine.backlog.requests, 'request')} has gained a token. Its KV cache may be too small.",
    )


def _starved(context: RuleContext, engine: Process) -> Held | None:
    if (since := _starved_since(context, engine)) is None:
        return None
    backlog = engine.backlog
    summary = (
        f"{engine.name} has scheduled no token for {context.age(since):.0f} s, "
        f"with {messages.count(backlog.requests, 'request')} unfinished."
    )
    if backlog.remote_kv:
        summary += f" {backlog.remote_kv} of them {'waits' if backlog.remote_kv == 1 else 'wait'} for remote KV."
    return Held(since, summary)


def _starved_since(context: RuleContext, engine: Process) -> float | None:
    since = engine.backlog.starved_since
    if since is None or not engine.alive or engine.is_stopped or "scheduler" in engine.blind:
        return None
    workers = context.now.workers_of(engine)
    # A long step is not starvation, and neither is a task or sleep.
    if any(worker.phase != "serving" or worker.task_since or _is_in_real_step(context, worker) for worker in workers):
        return None
    # The engine counts from when that step was scheduled, and its backlog may date from before the step's end.
    since = max([since, engine.backlog.nothing_to_run_at or since, *(worker.left_real_step for worker in workers)])
    if context.age(since) < context.limits.stall_seconds:
        return None
    # A script may leave requests in its engine for as long as it likes without stepping it.
    earlier = context.before.by_name.get(engine.name) if context.before else None
    is_stepped = earlier is not None and earlier.backlog.schedules < engine.backlog.schedules
    return since if engine.identity.has_loop or is_stepped else None


def _is_in_real_step(context: RuleContext, worker: Process) -> bool:
    """Whether the worker is still at a real step. Empty and dummy steps go on around a starving scheduler."""
    step = worker.steps[-1] if worker.steps else None
    is_working = context.activities[worker.name].has_step or context.age(worker.progress) < context.limits.stall_seconds
    return step is not None and step.kind == "real" and not step.empty_steps and is_working
