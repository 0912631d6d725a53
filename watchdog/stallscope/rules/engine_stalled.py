"""Requests or RPCs wait, and no token is scheduled for them."""

from collections.abc import Iterator

from stallscope.model.finding import Verdict
from stallscope.model.snapshot import Process
from stallscope.rules import reporting, wording
from stallscope.rules.scene import Cause, Scene


def find(scene: Scene) -> Iterator[Cause]:
    starved = [(since, engine) for engine in scene.now.core if (since := starved_since(scene, engine))]
    if not starved:
        return
    since, engine = min(starved, key=lambda each: each[0])
    backlog = engine.backlog
    summary = (
        f"{engine.name} has scheduled no token for {scene.age(since):.0f} s, "
        f"with {wording.count(backlog.requests, 'request')} unfinished."
    )
    if backlog.remote_kv:
        summary += f" {backlog.remote_kv} of them {'waits' if backlog.remote_kv == 1 else 'wait'} for remote KV."
    blamed = [each.name for _, each in starved]
    yield reporting.cause(scene, Verdict.ENGINE_STALLED, at=since, summary=summary, blamed=blamed)


def starved_since(scene: Scene, engine: Process) -> float | None:
    since = engine.backlog.starved_since
    if since is None or not engine.alive or engine.is_stopped or "scheduler" in engine.blind:
        return None
    workers = [p for p in scene.now.core if p.is_worker and p.identity.replica == engine.identity.replica]
    # A long step is not starvation, and neither is sleep.
    if any(worker.phase != "serving" or _is_in_real_step(scene, worker) for worker in workers):
        return None
    # The engine counts from when that step was scheduled, and its backlog may date from before the step's end.
    since = max([since, *(worker.left_real_step for worker in workers)])
    if scene.age(since) < scene.limits.stall_seconds:
        return None
    # A script may leave requests in its engine for as long as it likes without stepping it.
    earlier = scene.before.by_name.get(engine.name) if scene.before else None
    is_stepped = earlier is not None and earlier.backlog.schedules < engine.backlog.schedules
    return since if engine.identity.has_loop or is_stepped else None


def _is_in_real_step(scene: Scene, worker: Process) -> bool:
    """Whether the worker is still at a real step. Empty and dummy steps go on around a starving scheduler."""
    step = worker.steps[-1] if worker.steps else None
    is_working = worker.busy or scene.age(worker.progress) < scene.limits.stall_seconds
    return step is not None and step.kind == "real" and not step.empty_steps and is_working
