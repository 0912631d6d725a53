"""Sorts processes into deployments, and names them."""

from collections import Counter
from collections.abc import Iterable

from stallscope.model.finding import in_order
from stallscope.model.links import linked
from stallscope.model.snapshot import Process
from stallscope.sources import endings

Run = list[Process]
"""One start of one deployment, oldest process first."""


def runs_of(processes: Iterable[Process]) -> list[Run]:
    """A run is whatever shares a group, a queue or a launch, under one UID. Oldest first."""
    runs: list[Run] = []
    for part in linked(sorted(processes, key=_age), lambda process: process.identity.uid):
        launches, name = {_launch(process) for process in part}, part[0].identity.deployment
        kin = [run for run in reversed(runs) if any(_launch(process) in launches for process in run)]
        for run in sorted(kin, key=lambda run: run[0].identity.deployment != name):
            if _can_be_one(run, part):
                runs = [other for other in runs if other is not run]
                part = sorted(run + part, key=_age)  # noqa: PLW2901
        if kin and not any(map(_is_front_end, part)) and _ends_in_a_new_front_end(kin[0]):
            part.insert(0, kin[0].pop())
        runs.append(part)
    return sorted(map(endings.settled, runs), key=lambda run: _age(run[0]))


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
