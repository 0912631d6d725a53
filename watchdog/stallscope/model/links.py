"""Which processes work together: those that share one of vLLM's own groups, or a queue."""

from collections.abc import Callable, Collection, Hashable, Sequence

from stallscope.model.finding import Finding
from stallscope.model.snapshot import ENGINE_GROUP, Deployment, Process


def linked(processes: Sequence[Process], owner_of: Callable[[Process], Hashable] | None = None) -> list[list[Process]]:
    """The connected parts, in the order given. Processes whose `owner_of` differs are never linked.

    Without `owner_of`, the processes are taken for one deployment's, in which the engines' group has a unique id too.
    """
    parent = list(range(len(processes)))

    def root(index: int) -> int:
        while parent[index] != index:
            parent[index] = parent[parent[index]]
            index = parent[index]
        return index

    owner: dict[Hashable, int] = {}
    for index, process in enumerate(processes):
        groups = (s.id for s in process.groups if s.id and s.required and not (owner_of and s.id == ENGINE_GROUP))
        within = owner_of and owner_of(process)
        for link in (*groups, *(channel.id for channel in process.channels if channel.is_queue)):
            parent[root(index)] = root(owner.setdefault((within, link), index))
    parts: dict[int, list[Process]] = {}
    for index, process in enumerate(processes):
        parts.setdefault(root(index), []).append(process)
    return list(parts.values())


def linked_to(deployment: Deployment, names: Collection[str]) -> list[Process]:
    """The named engines and workers, and all that work with them. An independent replica is not among them."""
    wanted = set(names)
    parts = (part for part in linked(deployment.core) if any(process.name in wanted for process in part))
    return [process for part in parts for process in part]


def involved_in(deployment: Deployment, findings: Sequence[Finding]) -> tuple[Process, ...]:
    """The processes that these findings name, and the engines and workers that work with them."""
    if not findings:
        return ()
    names = {name for finding in findings for name in (*finding.culprits, *finding.waiting)}
    front_ends = (p for p in deployment.processes if p.name in names and not (p.is_worker or p.is_engine))
    return (*(linked_to(deployment, names) or deployment.core), *front_ends)
