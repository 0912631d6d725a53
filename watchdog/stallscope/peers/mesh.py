"""Joins the processes of other nodes to the deployments of this one.

The comparing happens on a thread of its own. The loop that runs the rules takes its latest outcome, and so never
waits for the network.
"""

import time
import uuid
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stallscope.model.blind_spots import BlindSpot, Unseen
from stallscope.model.snapshot import Backlog, Deployment, Membership, Process, Step
from stallscope.peers.client import PeerClient, PeerFailed, RemoteRun, shared_groups
from stallscope.peers.comparison import CrossReader, RemoteRing
from stallscope.peers.discovery import PeerDiscovery, calm_seconds
from stallscope.sources import deployments
from stallscope.sources.reading import Rings
from stallscope.sources.windows import Ring, Window, merged

COMPARE_SECONDS = 0.15
_NEIGHBOUR_SECONDS = 0.25
# With more peers than this, a look at the whole deployment is costly, and is taken less often while nothing is amiss.
MANY_PEERS = 8
SLOW_PACE_SECONDS = 1.0
_ALARMED_SECONDS = 0.4
_SEARCHING_SECONDS = 1.0
_FRESH_SECONDS = 1.5
_GRACE_SECONDS = 2.0


@dataclass(frozen=True)
class _Remote:
    """What other nodes add to one deployment."""

    processes: tuple[Process, ...] = ()
    operations: Mapping[tuple[str, str], Window] = field(default_factory=dict)
    steps: Mapping[str, tuple[Step, ...]] = field(default_factory=dict)
    diverged: frozenset[str] = frozenset()


Comparison = Mapping[str, _Remote]
"""The outcome of one comparison, by run."""


class Mesh:
    def __init__(self, discovery: PeerDiscovery) -> None:
        self.id = uuid.uuid4().hex
        self.discovery = discovery
        self.has_peers = discovery.is_configured
        """It is also set, from an HTTP thread, once another sidecar has asked this one."""
        self._remote: Comparison = {}
        self._readers: dict[tuple[str, str], CrossReader] = {}

    @property
    def clients(self) -> dict[str, PeerClient]:
        clients = (poller.client for poller in self.discovery.pollers.values())
        return {client.name: client for client in clients if client.view is None or client.view.sidecar != self.id}

    @property
    def problems(self) -> tuple[BlindSpot, ...]:
        lost = (client for client in self.clients.values() if not self._is_in_touch(client, time.monotonic()))
        failures = (f"The peer {client.name} {client.failure or 'has not sent any recent data'}." for client in lost)
        return (*self.discovery.problems, *map(Unseen.PEER_UNAVAILABLE.says, failures))

    @property
    def keeps_slow_pace(self) -> bool:
        """Whether there are many peers, and none of them is alarmed or differs from this node."""
        pollers = self.discovery.pollers.values()
        if len(pollers) <= MANY_PEERS or any(remote.diverged for remote in self._remote.values()):
            return False
        return not any(poller.client.view and poller.client.view.alarmed for poller in pollers)

    def adopt(self, comparison: Comparison) -> None:
        """Takes a comparison into use. Call it on the thread that calls `extend`."""
        self._remote = comparison

    def comparison(self, local: Sequence[Deployment], rings: Rings, alarmed_runs: Iterable[str]) -> Comparison:
        """Compares this node's groups with the peers'. It may wait for the network, and only one thread may call it."""
        now, clients, alarmed_runs = time.monotonic(), self.clients, set(alarmed_runs)
        views = {
            name: client.view for name, client in clients.items() if client.view and self._is_in_touch(client, now)
        }
        known = {process.identity.key for deployment in local for process in deployment.processes}
        runs = [run for view in views.values() for run in view.runs if _claim(run, known)]
        calm = calm_seconds(len(self.discovery.pollers))
        periods = dict.fromkeys(clients, calm)
        added, readers = {}, {}
        for deployment in local:
            remote = _joined_to(deployment, runs)
            origins = {process.origin or "" for process in remote}
            alarmed = deployment.run in alarmed_runs or any(views[origin].alarmed for origin in origins)
            for names, seconds in (
                (clients.keys() - origins if _lacks_members(deployment, remote) else (), _SEARCHING_SECONDS),
                (origins if alarmed else (), _ALARMED_SECONDS),
                (_neighbours(deployment, remote), neighbour_seconds(len(self.discovery.pollers))),
            ):
                periods.update({name: min(periods[name], seconds) for name in names})
            if remote:
                ours = {
                    (deployment.run, group): self._readers.get((deployment.run, group))
                    or CrossReader(members[0].side.name)
                    for group, members in deployment.groups.items()
                }
                readers.update(ours)
                by_group = {group: reader for (_, group), reader in ours.items()}
                added[deployment.run] = _compared(deployment, remote, rings, by_group, clients, alarmed)
        self._readers = readers
        for poller in self.discovery.pollers.values():
            poller.follow_every(periods.get(poller.client.name, calm))
        return added

    def extend(self, deployment: Deployment) -> Deployment:
        if (added := self._remote.get(deployment.run)) is None:
            return deployment
        digests: dict[tuple[str | None, int], object] = {}
        origins: dict[str | None, set[str | None]] = {}
        for process in (*deployment.processes, *added.processes):
            for side in process.groups:
                origins.setdefault(side.id, set()).add(process.origin)

        def completed(process: Process, side: Membership) -> Membership:
            """A difference is held back until it has been traced to its first operation, here or by its nodes."""
            fetched = added.operations.get((process.identity.key, side.id or ""))
            operations = merged(fetched, side.operations) if fetched else side.operations
            is_traced = not (process.origin and side.id) or side.id in added.diverged or len(origins[side.id]) == 1
            kept, agreed_up_to = [], 0
            for operation in operations:
                place, digest = (side.id, operation.number), (operation.digest, operation.openings)
                if digests.get(place) == digest:
                    agreed_up_to = operation.number
                is_first = side.id not in deployment.groups and operation.number == agreed_up_to + 1
                if digests.setdefault(place, digest) == digest or is_traced or is_first:
                    kept.append(operation)
            is_same = not fetched and len(kept) == len(operations)
            return side if is_same else side._replace(operations=tuple(kept))

        processes = []
        for process in (*deployment.processes, *added.processes):
            groups = tuple(completed(process, side) for side in process.groups)
            whole = process if groups == process.groups else process._replace(groups=groups)
            if fetched := added.steps.get(process.identity.key):
                whole = _with_earlier_steps(whole, fetched)
            processes.append(_without_waits(whole) if _is_stale(whole, deployment.taken) else whole)
        return replace(deployment, processes=deployments.with_names(processes))

    def _is_in_touch(self, client: PeerClient, now: float) -> bool:
        patience = _GRACE_SECONDS if client.failure else 2 * calm_seconds(len(self.discovery.pollers))
        return client.view is not None and now - client.view.seen < patience


def neighbour_seconds(peers: int) -> float:
    return _NEIGHBOUR_SECONDS if peers <= MANY_PEERS else SLOW_PACE_SECONDS


def _with_earlier_steps(process: Process, fetched: Iterable[Step]) -> Process:
    """A history is fetched after the reading. A later step beside that reading's counters would look like a skip."""
    first = process.steps[0].serial if process.steps else 0
    return process._replace(steps=(*sorted(step for step in fetched if step.serial < first), *process.steps))


def _is_stale(process: Process, now: float) -> bool:
    return process.seen is not None and process.alive and now - process.seen > _FRESH_SECONDS


def _without_waits(process: Process) -> Process:
    """Keeps what is still true of an old reading: its operations were issued, but its waits may have ended since."""
    backlog = Backlog(requests=process.backlog.requests)
    return process._replace(wait=None, busy=False, steady=False, backlog=backlog, vitals=None, device_issued=0)


def _claim(run: RemoteRun, known: set[str]) -> bool:
    """Whether the run is new. It may come twice: two sidecars can read one folder, and one can have two addresses."""
    is_new = len(run.keys) == len(run) and known.isdisjoint(run.keys)
    known |= run.keys
    return is_new


def _joined_to(deployment: Deployment, runs: Sequence[RemoteRun]) -> list[Process]:
    groups, rest, joined = set(shared_groups(deployment.processes)), list(runs), list[RemoteRun]()
    while found := [run for run in rest if not run.shared_groups.isdisjoint(groups)]:
        rest = [run for run in rest if run.shared_groups.isdisjoint(groups)]
        joined += found
        groups.update(*(run.shared_groups for run in found))
    # Nodes may run one deployment under different UIDs. But of two users on one node, only one is part of it.
    uid = deployment.processes[0].identity.uid
    users = {(run[0].origin, run[0].identity.uid) for run in joined}
    shared = {origin for origin, count in Counter(origin for origin, _ in users).items() if count > 1}
    return [process for run in joined if run[0].identity.uid == uid or run[0].origin not in shared for process in run]


def _lacks_members(deployment: Deployment, remote: Sequence[Process]) -> bool:
    missing = {
        key: members[0].side.size - len(members)
        for key, members in deployment.groups.items()
        if members[0].side.required
    }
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
    clients: Mapping[str, PeerClient],
    alarmed: bool,
) -> _Remote:
    theirs: dict[str, dict[str, Ring]] = {}
    for process in remote:
        client = clients[process.origin or ""]
        for side in process.groups:
            if side.id is not None and side.id in readers and client.failure is None:
                theirs.setdefault(side.id, {})[process.identity.key] = RemoteRing(
                    client, process, side, readers[side.id]
                )
    operations, diverged = {}, set()
    for group, others in theirs.items():
        keys = (member.process.identity.key for member in deployment.groups[group])
        ours = {key: rings[key, group] for key in keys if (key, group) in rings}
        try:
            found: dict[Hashable, Window] = (
                readers[group].across([*ours.values()], [*others.values()], alarmed=alarmed) if ours else {}
            )
        except PeerFailed:
            continue  # the client has noted it, and is left out until it answers again
        operations.update({(key, group): found.get(ring.key, ()) for key, ring in {**ours, **others}.items()})
        if readers[group].diverged_at is not None:
            diverged.add(group)
    steps = {key: fetched for reader in readers.values() for key, fetched in reader.steps.items()}
    return _Remote(tuple(remote), operations, steps, frozenset(diverged))
