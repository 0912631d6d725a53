"""Successive readings of the journals, with the little history that the rules need."""

import threading
from collections import deque
from dataclasses import replace

from stallscope.evidence.gather import Notes
from stallscope.model.snapshot import Deployment, Frame, Process, Snapshot, Vitals
from stallscope.rules import Limits, Scene, straggler
from stallscope.rules.scene import Arrival
from stallscope.rules.waits import is_idle, owes_reply
from stallscope.sources.folder import JournalFolder
from stallscope.sources.peers.mesh import Mesh, Rings
from stallscope.sources.peers.roster import Roster
from stallscope.sources.vitals import VitalsSampler

_QUIET_SECONDS = 1.0
_ALARM_SECONDS = 0.4


class Readings:
    def __init__(self, folder: JournalFolder, limits: Limits, roster: Roster | None = None) -> None:
        self.folder = folder
        self.mesh = Mesh(roster or Roster((), None))
        self.snapshot = self.local = Snapshot((), 0.0, 0.0)
        self.has_peers = self.mesh.roster.is_configured
        """Also once another sidecar has asked."""
        self.rings: Rings = {}
        self.alarmed: frozenset[str] = frozenset()
        """The runs for which every peer is to be read often."""
        self._limits = limits
        self._arrivals: dict[str, deque[Arrival]] = {}
        self._sampler = VitalsSampler(self._noted_stack)
        self._sampling = threading.Lock()
        self._vitals: dict[str, Vitals] = {}

    def next(self) -> list[Scene]:
        before = {deployment.run: deployment for deployment in self.snapshot.deployments}
        snapshot = self.folder.read()
        self.rings = self.folder.rings() if self.has_peers else {}
        self.local = local = replace(snapshot, deployments=tuple(map(self._with_vitals, snapshot.deployments)))
        whole = tuple(map(self._with_peers, local.deployments))
        self.snapshot = replace(local, deployments=whole, problems=(*local.problems, *self.mesh.problems))
        self._arrivals = {each.run: self._add_arrivals(each) for each in self.snapshot.deployments}
        return [
            Scene(each, before.get(each.run), self._limits, tuple(self._arrivals[each.run]))
            for each in self.snapshot.deployments
        ]

    def replaced(self) -> list[Scene]:
        """The deployments that the last reading found started again."""
        return [Scene(each, limits=self._limits) for each in self.snapshot.replaced]

    def compare_with_peers(self) -> None:
        self.mesh.compare(self.local.deployments, self.rings, self.alarmed)

    def sample_vitals(self) -> None:
        """Of the deployments in which something has stood still. A busy or idle one costs nothing."""
        with self._sampling:
            deployments = self.snapshot.deployments
            quiet = [p for each in deployments if _stands_still(each) for p in each.core if p.alive and not p.origin]
            probed = {process.pid for each in deployments for process in each.processes if process.pid}
            self._vitals = dict(self._sampler.sample(quiet, probed))

    def notes(self, deployment: Deployment) -> dict[str, Notes]:
        return {process.name: file for process in deployment.processes if (file := self.folder.journal(process))}

    def no_probe(self) -> str:
        found = "has no journal" if self.folder.path.is_dir() else "does not exist"
        return (
            f"No probe is in sight: {self.folder.path} {found}. Either vLLM has not got far enough, or it runs without "
            "the probe (start it with `stallscope run`, or put `stallscope install-probe`'s folder on its PYTHONPATH), "
            "or VLLM_PLUGINS is set and leaves out `stallscope`, or STALLSCOPE_PROBE is off, or vLLM has another "
            "STALLSCOPE_DIR or cannot write there, which its log would say."
        )

    def _noted_stack(self, process: Process) -> tuple[float, tuple[Frame, ...]] | None:
        file = self.folder.journal(process)
        return file.stack() if file else None

    def _with_peers(self, deployment: Deployment) -> Deployment:
        try:
            return self.mesh.extend(deployment)
        except (ValueError, OverflowError):  # a peer's config that is no config; its ranks are then out of sight
            return deployment

    def _with_vitals(self, deployment: Deployment) -> Deployment:
        if not self._vitals:
            return deployment
        processes = tuple(p._replace(vitals=self._vitals.get(p.identity.key)) for p in deployment.processes)
        return replace(deployment, processes=processes)

    def _add_arrivals(self, deployment: Deployment) -> deque[Arrival]:
        arrivals = self._arrivals.get(deployment.run, deque())
        arrivals.extend(straggler.arrivals(deployment))
        while arrivals and deployment.taken - arrivals[0].taken > 2 * self._limits.stall_seconds:
            arrivals.popleft()
        return arrivals


def is_troubled(deployment: Deployment) -> bool:
    """Something has stood still for a moment, or has begun to end."""
    is_ending = any(process.marks or not process.alive for process in deployment.local)
    is_alive = any(process.alive for process in deployment.local)
    return (is_ending and is_alive) or _stands_still(replace(deployment, processes=deployment.local), _ALARM_SECONDS)


def _stands_still(deployment: Deployment, seconds: float = _QUIET_SECONDS) -> bool:
    def oldest(process: Process) -> float:
        is_held = process.busy or (process.wait and not is_idle(process, process.wait)) or owes_reply(process)
        is_held = is_held or process.device_is_behind
        since = (
            process.heartbeat + (_QUIET_SECONDS - seconds),
            process.backlog.starved_since,
            process.progress if is_held else None,
        )
        return min((each for each in since if each), default=deployment.taken)

    return any(p.alive and (p.seen or deployment.taken) - oldest(p) > seconds for p in deployment.core)
