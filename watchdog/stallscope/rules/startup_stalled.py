"""Before serving, ranks wait and no process shows progress."""

from stallscope.model.finding import Verdict
from stallscope.rules import reporting, wording
from stallscope.rules.scene import Cause, Scene
from stallscope.rules.stalls import Stall


def explain(scene: Scene, stall: Stall) -> Cause | None:
    """Loading may take 40 minutes, so a wait alone says nothing: every process must have been seen doing nothing."""
    signs = [max(p.progress, p.vitals.last_work) if p.vitals else scene.now.taken for p in scene.now.core if p.alive]
    if scene.age(max(signs)) < scene.limits.stall_seconds:
        return None
    absent = [process for process in stall.holders if process.wait is None or process.is_stopped]
    first = (absent or stall.holders)[0]
    summary = (
        f"Start-up has shown no progress for {scene.age(max(signs)):.0f} s; {first.name} {wording.activity(first)}."
    )
    if not absent:
        summary += " The rank that it waits for is not in sight."
    blamed = [process.name for process in absent]
    return reporting.cause(
        scene, Verdict.STARTUP_STALLED, at=stall.since, summary=summary, blamed=blamed, waiting=stall.waiting
    )
