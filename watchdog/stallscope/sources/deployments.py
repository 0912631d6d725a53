"""Sorts processes into deployments, and names them."""

from collections import Counter
from collections.abc import Iterable, Sequence

from stallscope.model.finding import in_order
from stallscope.model.snapshot import ENGINE_GROUP, Process

Run = list[Process]
"""One start of one deployment, oldest process first."""


def runs_of(processes: Iterable[Process]) -> list[Run]:
    """A run is whatever shares a group, a queue or a launch. Oldest first."""
    runs: list[Run] = []
    for part in _linked(sorted(processes, key=lambda process: process.identity.key)):
        # One script may start several engines, whose ranks have one launch and the same names.
        launches = {process.identity.launch for process in part}
        kin = [run for run in reversed(runs) if any(process.identity.launch in launches for process in run)]
        for run in kin:
            if not _names(run) & _names(part):
                runs.remove(run)
                part = run + part  # noqa: PLW2901
        runs.append(sorted(part, key=lambda process: process.identity.key))
    return sorted(runs, key=lambda run: run[0].identity.key)


def is_replaced(run: Run, by: Run) -> bool:
    """Whether `by` is a restart. Workers may outlive their server, so it is enough that the first process is gone."""
    first, successor = run[0], by[0]
    same_name = first.identity.deployment == successor.identity.deployment
    if not same_name or successor.identity.key <= first.identity.key:
        return False
    core = [process for process in run if process.is_worker or process.is_engine]
    gone = [first] if not first.alive else core if core and not any(process.alive for process in core) else []
    return bool(gone) and all(process.heartbeat <= successor.identity.started for process in gone)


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


def _linked(processes: Sequence[Process]) -> list[Run]:
    parent = list(range(len(processes)))

    def root(index: int) -> int:
        while parent[index] != index:
            parent[index] = parent[parent[index]]
            index = parent[index]
        return index

    owner: dict[str, int] = {}
    for index, process in enumerate(processes):
        groups = (side.id for side in process.groups if side.id and side.required and side.id != ENGINE_GROUP)
        for link in (*groups, *(channel.id for channel in process.channels if channel.is_queue)):
            parent[root(index)] = root(owner.setdefault(link, index))
    parts: dict[int, Run] = {}
    for index, process in enumerate(processes):
        parts.setdefault(root(index), []).append(process)
    return list(parts.values())
