"""Every rank issued the same work, and the device does not finish it. Also with one GPU."""

from stallscope.model.finding import Verdict
from stallscope.model.snapshot import Process
from stallscope.rules import reporting, wording
from stallscope.rules.scene import Cause, Scene
from stallscope.rules.stalls import Stall


def explain(scene: Scene, stall: Stall | None) -> Cause | None:
    stuck = [process for process in scene.now.core if _is_stuck(scene, process)]
    names = [process.name for process in stuck]
    if not stuck or (stall and any(holder.name not in names or holder.is_stopped for holder in stall.holders)):
        return None
    since = max(process.progress for process in stuck)
    summary = (
        f"The {wording.agree(names, 'GPU', 'GPUs')} of {wording.names(names)} {wording.agree(names, 'has', 'have')} "
        f"not finished the work issued {scene.age(since):.0f} s ago, and no rank in sight lags."
    )
    waiting = stall.waiting if stall else ()
    return reporting.cause(scene, Verdict.DEVICE_STALLED, at=since, summary=summary, blamed=names, waiting=waiting)


def _is_stuck(scene: Scene, process: Process) -> bool:
    """A GPU whose collective some peer has yet to issue is only waiting."""
    is_quiet = process.alive and process.device_is_behind and scene.quiet_for(process) >= scene.limits.stall_seconds
    return is_quiet and not any(scene.graph.laggards(process))
