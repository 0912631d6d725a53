"""Sorts processes into runs of deployments, and names them."""

import math
from collections import Counter
from collections.abc import Iterable

from stallscope.model.finding import in_order
from stallscope.model.links import linked
from stallscope.model.snapshot import Mark, Process

_TEARDOWN_SECONDS = 1.0  # by then an engine that is being ended has got its signal
_ORPHAN_SECONDS = 10.0  # by then the processes of an actor that Ray has ended are gone too

Run = list[Process]
"""One start of one deployment, oldest process first."""


def runs_of(processes: Iterable[Process]) -> list[Run]:
    """A run is whatever shares a group, a queue or a launch, under one UID. Oldest first."""
    runs: list[Run] = []
    for part in linked(sorted(processes, key=_age), lambda process: process.identity.uid):
        launches, name = {_launch(process) for process in part}, part[0].identity.deployment
        related = [run for run in reversed(runs) if any(_launch(process) in launches for process in run)]
        for run in sorted(related, key=lambda run: run[0].identity.deployment != name):
            if _can_be_one(run, part):
                runs = [other for other in runs if other is not run]
                part = sorted(run + part, key=_age)  # noqa: PLW2901
        if related and not any(map(_is_front_end, part)) and _ends_in_a_new_front_end(related[0]):
            part.insert(0, related[0].pop())
        runs.append(part)
    return sorted(map(_with_corrected_marks, runs), key=lambda run: _age(run[0]))


def _with_corrected_marks(run: Run) -> Run:
    """Corrects the marks of a run's ending, where one journal alone gives the wrong idea."""
    if not any(process.marks or not process.alive for process in run):
        return run
    return [_with_rays_stop(process, run) for process in (_without_others_teardown(run[0], run), *run[1:])]


def _without_others_teardown(script: Process, run: Run) -> Process:
    """A script with several engines has one journal. If this one has served on, the script ended another."""
    if script.is_engine or script.is_worker or (teardown := script.mark("teardown")) is None:
        return script
    reached = teardown.at + _TEARDOWN_SECONDS
    first_mark = min((mark.at for process in run for mark in process.marks if mark is not teardown), default=math.inf)
    if first_mark <= reached or not any(step.opened > reached for process in run for step in process.steps[-1:]):
        return script
    return script._replace(marks=tuple(mark for mark in script.marks if mark is not teardown))


def _with_rays_stop(actor: Process, run: Run) -> Process:
    """Ray ends an actor with no signal. It is taken for a stop if the actor was at rest, and its run ends with it."""
    if actor.alive or actor.marks or not (actor.identity.root and actor.identity.is_ray_actor):
        return actor
    is_outlived = any(process.heartbeat > actor.heartbeat + _ORPHAN_SECONDS for process in run)
    if is_outlived or actor.runs_step or actor.task_since is not None:
        return actor
    return actor._replace(marks=(Mark("signal", actor.heartbeat),))


def _age(process: Process) -> tuple[float, str]:
    return process.identity.order


def _launch(process: Process) -> tuple[int | None, str]:
    return process.identity.uid, process.identity.launch


def _can_be_one(earlier: Run, later: Run) -> bool:
    """A launch is inherited: by the several engines of one script, by a neighbour, and by a restart."""
    servers = {process.identity.deployment for process in (*earlier, *later) if _is_front_end(process)}
    had_ended = not is_alive(earlier) and _last_seen(earlier) < later[0].identity.started
    is_restart = had_ended and "frontend" in later[0].identity.roles
    return not _names(earlier) & _names(later) and len(servers) < 2 and not is_restart


def _is_front_end(process: Process) -> bool:
    return process.identity.roles == ("frontend",)


def _ends_in_a_new_front_end(run: Run) -> bool:
    """With the same launch and name, a second server's front end looks like the first's until its engines appear."""
    return len(run) > 2 and _is_front_end(run[0]) and _is_front_end(run[-1]) and not _is_front_end(run[-2])


def is_alive(run: Run) -> bool:
    return any(process.alive for process in run)


def _last_seen(run: Run) -> float:
    return max(process.heartbeat for process in run)


def _is_later(run: Run, than: Run) -> bool:
    return is_alive(run) if _are_of_two_boots(run, than) else _age(run[0]) > _age(than[0])


def _are_of_two_boots(one: Run, other: Run) -> bool:
    boots = one[0].identity.boot, other[0].identity.boot
    return all(boots) and boots[0] != boots[1]


def is_replaced(run: Run, by: Run) -> bool:
    """Whether `by` is a restart. Workers may outlive their server, so it is enough that the first process is gone."""
    first, successor = run[0], by[0]
    if not is_later_namesake(by, run):
        return False
    if _are_of_two_boots(run, by):
        return True
    core = [process for process in run if process.is_worker or process.is_engine]
    gone = [first] if not first.alive else core if core and not any(process.alive for process in core) else []
    return bool(gone) and all(process.heartbeat <= successor.identity.started for process in gone)


def is_later_namesake(run: Run, of: Run) -> bool:
    return run[0].identity.deployment == of[0].identity.deployment and _is_later(run, of)


def is_succeeded(run: Run, by: Run) -> bool:
    """Whether a run that has ended has given way to another, whatever its name: a later one, or one that serves on."""
    if is_alive(run):
        return False
    ended = _last_seen(run)
    return _is_later(by, run) or any(p.alive and step.opened > ended for p in by for step in p.steps[-1:])


def with_names(run: Run) -> tuple[Process, ...]:
    """Front ends have no rank, so they are numbered by age."""
    seen: Counter[str] = Counter()
    named = {}
    for process in run:
        name = process.identity.name
        if name == "frontend":
            name = f"frontend{seen[name]}"
        elif seen[name]:
            name = f"{name}.{seen[name]}"
        seen[process.identity.name] += 1
        named[name] = process if name == process.name else process._replace(name=name)
    return tuple(named[name] for name in in_order(named))


def _names(run: Run) -> set[str]:
    return {process.identity.name for process in run} - {"frontend"}
