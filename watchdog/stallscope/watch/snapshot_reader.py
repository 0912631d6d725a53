"""Successive readings of the journals, with the little history that the rules need."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace

from stallscope.evidence.gather import Notes
from stallscope.model.blind_spots import BlindSpot, Unseen
from stallscope.model.snapshot import Deployment, Frame, Process, Snapshot, Vitals
from stallscope.peers.discovery import PeerDiscovery
from stallscope.peers.mesh import SLOW_PACE_SECONDS, Mesh
from stallscope.rules import Limits, RuleContext
from stallscope.rules.context import Arrival
from stallscope.rules.verdicts import straggler
from stallscope.sources.folder import JournalFolder
from stallscope.sources.journal import JournalFile
from stallscope.sources.reading import Reading
from stallscope.sources.vitals import VitalsSampler
from stallscope.watch.gpus import GpuSampler
from stallscope.watch.listeners import Listeners

_QUIET_SECONDS = 1.0
_ALARM_SECONDS = 0.4


class SnapshotReader:
    """One thread reads. Others use a `Reading` that it has made, and the methods that take one."""

    def __init__(
        self,
        folder: JournalFolder,
        limits: Limits,
        discovery: PeerDiscovery | None = None,
        limits_of: Callable[[Deployment], Limits] | None = None,
    ) -> None:
        """`limits_of` is for deployments that have limits of their own."""
        self.folder = folder
        self.mesh = Mesh(discovery or PeerDiscovery((), None))
        self.latest = Reading()
        self.limits = limits
        self._listeners = Listeners(is_parent=folder.supervisor is not None)
        self._limits_of = limits_of or (lambda deployment: self.limits)
        self._arrivals: dict[str, deque[Arrival]] = {}
        self._vitals: Mapping[str, Vitals] = {}
        self.gpus = GpuSampler()
        # These five belong to whichever thread samples the vitals.
        self._sampling = threading.Lock()
        self._sampler = VitalsSampler(self._noted_stack, limits.stall_seconds, limits.hang_seconds, self.gpus)
        self._quiet: list[Process] = []
        self._starting: list[Process] = []
        self._sampled_journals: Mapping[str, JournalFile] = {}

    @property
    def snapshot(self) -> Snapshot:
        return self.latest.snapshot

    @property
    def alarmed(self) -> frozenset[str]:
        return self.latest.alarmed

    @alarmed.setter
    def alarmed(self, runs: frozenset[str]) -> None:
        self.latest = replace(self.latest, alarmed=runs)

    def next(self) -> list[RuleContext]:
        before = {deployment.run: deployment for deployment in self.snapshot.deployments}
        read = self.folder.read()
        rings = self.folder.rings() if self.mesh.has_peers else {}
        local = replace(read, deployments=tuple(map(self._with_vitals, read.deployments))) if self._vitals else read
        whole = tuple(self._with_peers(deployment).without_lost_replicas() for deployment in local.deployments)
        snapshot = replace(local, deployments=whole, problems=(*local.problems, *self.mesh.problems))
        self.latest = Reading(self._listeners.added_to(snapshot), local, rings, self.folder.journals(), self.alarmed)
        self._arrivals = {deployment.run: self._add_arrivals(deployment) for deployment in self.snapshot.deployments}
        return [
            RuleContext(each, before.get(each.run), self._limits_of(each), tuple(self._arrivals[each.run]))
            for each in self.snapshot.deployments
        ]

    def finds_nothing_new(self) -> bool:
        """Between the readings of a deployment with many peers: reads this node's journals alone, as a quick check."""
        is_due = time.monotonic() - self.snapshot.taken >= SLOW_PACE_SECONDS
        if is_due or self.alarmed or not self.mesh.keeps_slow_pace:
            return False
        local = self.folder.read().deployments
        if {each.run for each in local} != self._arrivals.keys():
            return False
        for each in local:
            self._add_arrivals(each)
        return not any(is_troubled(each) or RuleContext(each).differences for each in local)

    def replaced(self) -> list[RuleContext]:
        """The deployments that the last reading found started again."""
        return [RuleContext(old.without_lost_replicas(), limits=self._limits_of(old)) for old in self.snapshot.replaced]

    def sample_vitals(self) -> None:
        self.adopt_vitals(self.vitals_of(self.latest))

    def vitals_of(self, reading: Reading) -> Mapping[str, Vitals]:
        """Samples the deployments that are starting or make no progress. A busy or idle one costs nothing."""
        deployments = reading.snapshot.deployments
        probed = {process.pid for deployment in deployments for process in deployment.local if process.pid}
        with self._sampling:
            if reading.journals is not self._sampled_journals:  # otherwise it is the same reading as last time
                self._starting = [p for each in deployments if each.has_yet_to_serve for p in each.local if p.alive]
                still = (each for each in deployments if not each.has_yet_to_serve and _stands_still(each))
                self._quiet = [
                    process for each in still for process in each.local if process.alive and _serves(process)
                ]
            self._sampled_journals = reading.journals
            return self._sampler.sample(self._quiet, probed, self._starting)

    def adopt_vitals(self, vitals: Mapping[str, Vitals]) -> None:
        self._vitals = vitals

    def notes(self, deployment: Deployment) -> Mapping[str, Notes]:
        return self.latest.notes(deployment)

    def no_probe(self) -> BlindSpot:
        found = "has no journal" if self.folder.path.is_dir() else "does not exist"
        return Unseen.NO_PROBE.says(
            f"stallscope cannot see any probe: {self.folder.path} {found}. If vLLM is only just starting, wait a "
            "moment. Otherwise start it with `stallscope run`, or put the folder from `stallscope install-probe` on "
            "its PYTHONPATH. Also check that VLLM_PLUGINS, if set, lists `stallscope`, that STALLSCOPE_PROBE is not "
            "off, and that vLLM has the same STALLSCOPE_DIR and can write to it."
        )

    def _noted_stack(self, process: Process) -> tuple[float, tuple[Frame, ...]] | None:
        file = self._sampled_journals.get(process.identity.key)
        return file.stack() if file else None

    def _with_peers(self, deployment: Deployment) -> Deployment:
        try:
            return self.mesh.extend(deployment)
        except (ValueError, OverflowError):  # a peer sent an invalid config, so its ranks are left out
            return deployment

    def _with_vitals(self, deployment: Deployment) -> Deployment:
        processes = tuple(p._replace(vitals=self._vitals.get(p.identity.key)) for p in deployment.processes)
        return replace(deployment, processes=processes)

    def _add_arrivals(self, deployment: Deployment) -> deque[Arrival]:
        arrivals = self._arrivals.get(deployment.run, deque())
        arrivals.extend(straggler.arrivals(deployment))
        while arrivals and deployment.taken - arrivals[0].taken > 2 * self._limits_of(deployment).stall_seconds:
            arrivals.popleft()
        return arrivals


def is_troubled(deployment: Deployment) -> bool:
    """Something has stood still for a moment, or has begun to end."""
    is_ending = any(process.marks or not process.alive for process in deployment.local)
    is_alive = any(process.alive for process in deployment.local)
    return (is_ending and is_alive) or _stands_still(replace(deployment, processes=deployment.local), _ALARM_SECONDS)


def _stands_still(deployment: Deployment, seconds: float = _QUIET_SECONDS) -> bool:
    context = RuleContext(deployment)

    def has_stood_still(process: Process) -> bool:
        limit = (process.seen or deployment.taken) - seconds
        since = (
            process.heartbeat + (_QUIET_SECONDS - seconds),
            process.backlog.starved_since,
            process.backlog.thrashing_since,
            *process.hand_overs.values(),
        )
        if any(moment and moment < limit for moment in since):
            return True
        # The activities are worked out only if they are needed, which is costly with hundreds of ranks.
        return (
            bool(process.progress) and process.progress < limit and context.activities[process.name].since is not None
        )

    return any(has_stood_still(process) for process in deployment.processes if process.alive and _serves(process))


def _serves(process: Process) -> bool:
    """A script that only holds an engine may stand still for as long as it likes."""
    return process.is_worker or process.is_engine or "accept" in process.hand_overs
