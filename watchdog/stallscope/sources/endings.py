"""Corrects the marks of a run's ending, where one journal alone gives the wrong idea."""

import math

from stallscope.model.snapshot import Mark, Process

_TEARDOWN_SECONDS = 1.0  # by then an engine that is being ended has got its signal
_ORPHAN_SECONDS = 10.0  # by then the processes of an actor that Ray has ended are gone too


def settled(run: list[Process]) -> list[Process]:
    """The run's oldest process comes first."""
    if not any(process.marks or not process.alive for process in run):
        return run
    return [_with_rays_stop(process, run) for process in (_without_others_teardown(run[0], run), *run[1:])]


def _without_others_teardown(script: Process, run: list[Process]) -> Process:
    """A script with several engines has one journal. If this one has served on, the script ended another."""
    if script.is_engine or script.is_worker or (teardown := script.mark("teardown")) is None:
        return script
    reached = teardown.at + _TEARDOWN_SECONDS
    first_mark = min((mark.at for process in run for mark in process.marks if mark is not teardown), default=math.inf)
    if first_mark <= reached or not any(step.opened > reached for process in run for step in process.steps[-1:]):
        return script
    return script._replace(marks=tuple(mark for mark in script.marks if mark is not teardown))


def _with_rays_stop(actor: Process, run: list[Process]) -> Process:
    """Ray ends an actor with no signal. It is taken for a stop if the actor was at rest, and its run ends with it."""
    if actor.alive or actor.marks or not (actor.identity.root and actor.identity.is_ray_actor):
        return actor
    is_outlived = any(process.heartbeat > actor.heartbeat + _ORPHAN_SECONDS for process in run)
    if is_outlived or actor.busy or actor.task_since is not None:
        return actor
    return actor._replace(marks=(Mark("signal", actor.heartbeat),))
