"""Groups equal stacks, and marks the frame where the ranks part."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from stallscope.model.diagnosis import NamedStack, ProcessReport, StackGroup
from stallscope.model.snapshot import Stack
from stallscope_probe.recording import call_sites


def without_probe(stack: Stack) -> Stack:
    return tuple(frame for frame in stack if not call_sites.is_hook(frame.function, frame.file))


def all_without_probe(stacks: Iterable[NamedStack]) -> tuple[NamedStack, ...]:
    """The stacks without the probe's frames, and without the probe's own threads."""
    foreign = (named for named in stacks if not named.name.startswith("stallscope"))
    return tuple(replace(named, stack=stack) for named in foreign if (stack := without_probe(named.stack)))


def grouped(processes: Iterable[ProcessReport]) -> tuple[StackGroup, ...]:
    groups: dict[tuple[str, bool, Stack], list[str]] = {}
    for process in processes:
        if process.stack:
            groups.setdefault((process.deployment, "worker" in process.roles, process.stack), []).append(process.name)
    found = []
    for (deployment, is_worker, stack), names in sorted(groups.items(), key=lambda item: (item[0][0], not item[0][1])):
        peers = [key[2] for key in groups if is_worker and key[:2] == (deployment, True) and key[2] != stack]
        found.append(StackGroup(deployment, tuple(names), stack, _parts_at(stack, peers)))
    return tuple(found)


def _parts_at(stack: Stack, others: Sequence[Stack]) -> int | None:
    if not others:
        return None
    for depth in range(1, len(stack) + 1):
        if any(len(other) < depth or other[-depth] != stack[-depth] for other in others):
            return len(stack) - depth
    return 0
