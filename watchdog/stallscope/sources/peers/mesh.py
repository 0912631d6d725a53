"""Joins the processes of other nodes to the deployments of this one.

The comparing happens on a thread of its own. The loop that runs the rules takes its latest outcome, and so never
waits for the network.
"""

import time
import uuid
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stallscope.model.snapshot import ENGINE_GROUP, Backlog, Deployment, Membership, Process, Step
from stallscope.sources import deployments
from stallscope.sources.peers.comparison import CrossReader, RemoteRing
from stallscope.sources.peers.link import Link, PeerFailed
from stallscope.sources.peers.roster import CALM_SECONDS, Roster
from stallscope.sources.windows import Ring, Window, merged

COMPARE_SECONDS = 0.15
_NEIGHBOUR_SECONDS = 0.25
_ALARMED_SECONDS = 0.4
_SEARCHING_SECONDS = 1.0
_FRESH_SECONDS = 1.5
_GRACE_SECONDS = 2.0

Rings = Mapping[tuple[str, str], Ring]
"""By process key and group id."""


@dataclass(frozen=True)
class _Abroad:
    """What other nodes add to one deployment."""

    processes: tuple[Process, ...] = ()
    operations: Mapping[tuple[str, str], Window] = field(default_factory=dict)
    steps: Mapping[str, tuple[Step, ...]] = field(default_factory=dict)
    parted: frozenset[str] = frozenset()


class Mesh:
    def __init__(self, roster: Roster) -> None:
        self.id = uuid.uuid4().hex
        self.roster = roster
        self._abroad: dict[str, _Abroad] = {}
        self._readers: dict[tuple[str, str], CrossReader] = {}

    @property
    def links(self) -> dict[str, Link]:
        links = (follower.link for follower in self.roster.followers.values())
        return {link.name: link for link in links if link.view is None or link.view.sidecar != self.id}

    @property
    def problems(self) -> tuple[str, ...]:
        lost = (link for link in self.links.values() if not _is_in_touch(link, time.monotonic()))
        failures = (f"The peer {link.name} {link.failure or 'has not given a current reading'}." for link in lost)
        return (*self.roster.problems, *failures)

    def compare(self, local: Sequence[Deployment], rings: Rings, alarmed_runs: Iterable[str]) -> None:
        now, links, alarmed_runs = time.monotonic(), self.links, set(alarmed_runs)
        views = {name: link.view for name, link in links.items() if link.view and _is_in_touch(link, now)}
        known = {process.identity.key for deployment in local for process in deployment.processes}
        runs = [run for view in views.values() for run in view.runs if _claim(run, known)]
        periods = dict.fromkeys(links, CALM_SECONDS)
        abroad, readers = {}, {}
        for deployment in local:
            remote = _joined_to(deployment, runs)
            origins = {process.origin or "" for process in remote}
            alarmed = deployment.run in alarmed_runs or any(views[origin].alarmed for origin in origins)
            for names, seconds in (
                (links.keys() - origins if _lacks_members(deployment, remote) else (), _SEARCHING_SECONDS),
                (origins if alarmed else (), _ALARMED_SECONDS),
                (_neighbours(deployment, remote), _NEIGHBOUR_SECONDS),
            ):
                periods.update({name: min(periods[name], seconds) for name in names})
            if remote:
                ours = {
                    (deployment.run, group): self._readers.get((deployment.run, group))
                    or CrossReader(each[0].side.name)
                    for group, each in deployment.groups.items()
                }
                readers.update(ours)
                by_group = {group: reader for (_, group), reader in ours.items()}
                abroad[deployment.run] = _compared(deployment, remote, rings, by_group, links, alarmed)
        self._abroad, self._readers = abroad, readers
        for follower in self.roster.followers.values():
            follower.follow_every(periods.get(follower.link.name, CALM_SECONDS))

    def extend(self, deployment: Deployment) -> Deployment:
        if (abroad := self._abroad.get(deployment.run)) is None:
            return deployment
        digests: dict[tuple[str | None, int], tuple[int, int]] = {}
        origins: dict[str | None, set[str | None]] = {}
        for process in (*deployment.processes, *abroad.processes):
            for side in process.groups:
                origins.setdefault(side.id, set()).add(process.origin)

        def completed(process: Process, side: Membership) -> Membership:
            """A difference is held back until it has been traced to its first operation, here or by its nodes."""
            operations = merged(abroad.operations.get((process.identity.key, side.id or ""), ()), side.operations)
            is_traced = not (process.origin and side.id) or side.id in abroad.parted or len(origins[side.id]) == 1
            kept, agreed_up_to = [], 0
            for each in operations:
                place, mark = (side.id, each.number), (each.digest, each.openings)
                if digests.get(place) == mark:
                    agreed_up_to = each.number
                is_first = side.id not in deployment.groups and each.number == agreed_up_to + 1
                if digests.setdefault(place, mark) == mark or is_traced or is_first:
                    kept.append(each)
            return side._replace(operations=tuple(kept))

        processes = []
        for process in (*deployment.processes, *abroad.processes):
            whole = process._replace(groups=tuple(completed(process, side) for side in process.groups))
            if fetched := abroad.steps.get(process.identity.key):
                whole = _with_earlier_steps(whole, fetched)
            processes.append(_without_the_present(whole) if _is_stale(whole, deployment.taken) else whole)
        return replace(deployment, processes=deployments.with_names(processes))


def _is_in_touch(link: Link, now: float) -> bool:
    patience = _GRACE_SECONDS if link.failure else 2 * CALM_SECONDS
    return link.view is not None and now - link.view.seen < patience


def _with_earlier_steps(process: Process, fetched: Iterable[Step]) -> Process:
    """A history is fetched after the reading. A later step beside that reading's counters would look like a skip."""
    first = process.steps[0].serial if process.steps else 0
    return process._replace(steps=(*sorted(step for step in fetched if step.serial < first), *process.steps))


def _is_stale(process: Process, now: float) -> bool:
    return process.seen is not None and process.alive and now - process.seen > _FRESH_SECONDS


def _without_the_present(process: Process) -> Process:
    """What it has issued stays true. What it was waiting for may not."""
    backlog = Backlog(requests=process.backlog.requests)
    return process._replace(wait=None, busy=False, steady=False, backlog=backlog, vitals=None, device_issued=0)


def _claim(run: Sequence[Process], known: set[str]) -> bool:
    """Two sidecars may read one folder, and one sidecar may have two addresses."""
    keys = {process.identity.key for process in run}
    is_new = len(keys) == len(run) and known.isdisjoint(keys)
    known |= keys
    return is_new


def _ties(processes: Iterable[Process]) -> set[str]:
    return {side.id for each in processes for side in each.groups if side.id and side.required} - {ENGINE_GROUP}


def _joined_to(deployment: Deployment, runs: Sequence[Sequence[Process]]) -> list[Process]:
    ties, rest, joined = _ties(deployment.processes), [(run, _ties(run)) for run in runs], list[Process]()
    while found := [(run, own) for run, own in rest if not own.isdisjoint(ties)]:
        rest = [(run, own) for run, own in rest if own.isdisjoint(ties)]
        for run, own in found:
            joined += run
            ties |= own
    # Nodes may run one deployment under different UIDs. But of two users on one node, only one is part of it.
    uid = deployment.processes[0].identity.uid
    users = {(process.origin, process.identity.uid) for process in joined}
    shared = {origin for origin, count in Counter(origin for origin, _ in users).items() if count > 1}
    return [process for process in joined if process.identity.uid == uid or process.origin not in shared]


def _lacks_members(deployment: Deployment, remote: Sequence[Process]) -> bool:
    missing = {key: each[0].side.size - len(each) for key, each in deployment.groups.items() if each[0].side.required}
    for side in (side for process in remote for side in process.groups if side.id in missing):
        missing[side.id or ""] -= 1
    return any(count > 0 for count in missing.values()) and any(process.alive for process in deployment.core)


def _neighbours(deployment: Deployment, remote: Sequence[Process]) -> set[str]:
    """Agreement is transitive, so it is enough to follow, in each group, the node of the next member around."""
    nearest: dict[str, tuple[int, str]] = {}
    for process in remote:
        for side in process.groups:
            if side.id is not None and (members := deployment.groups.get(side.id)):
                distance = (side.position - members[0].side.position) % max(1, side.size), process.origin or ""
                nearest[side.id] = min(distance, nearest.get(side.id, distance))
    return {origin for _, origin in nearest.values()}


def _compared(
    deployment: Deployment,
    remote: Sequence[Process],
    rings: Rings,
    readers: Mapping[str, CrossReader],
    links: Mapping[str, Link],
    alarmed: bool,
) -> _Abroad:
    theirs: dict[str, dict[str, Ring]] = {}
    for process in remote:
        link = links[process.origin or ""]
        for side in process.groups:
            if side.id is not None and side.id in readers and link.failure is None:
                theirs.setdefault(side.id, {})[process.identity.key] = RemoteRing(link, process, side, readers[side.id])
    operations, parted = {}, set()
    for group, others in theirs.items():
        keys = (member.process.identity.key for member in deployment.groups[group])
        ours = {key: rings[key, group] for key in keys if (key, group) in rings}
        try:
            found: dict[Hashable, Window] = (
                readers[group].across([*ours.values()], [*others.values()], alarmed=alarmed) if ours else {}
            )
        except PeerFailed:
            continue  # the link has noted it, and is left out until it answers again
        operations.update({(key, group): found.get(ring.key, ()) for key, ring in {**ours, **others}.items()})
        if readers[group].parted_at is not None:
            parted.add(group)
    steps = {key: each for reader in readers.values() for key, each in reader.steps.items()}
    return _Abroad(tuple(remote), operations, steps, frozenset(parted))
