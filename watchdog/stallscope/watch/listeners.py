"""Whether anything listens where vLLM should, for the times when no journal can say. It never opens a connection."""

import time
from dataclasses import replace

import psutil

from stallscope.model.snapshot import Deployment, Snapshot
from stallscope.sources.vitals import unless_gone
from stallscope_probe import sockets

_LOOK_SECONDS = 1.0
_START_SECONDS = 300.0
"""A command that shows neither a journal nor a listening socket by then serves out of our sight, if at all."""


class Listeners:
    def __init__(self, *, is_parent: bool) -> None:
        """`is_parent` says that this process has just started vLLM, as `stallscope run` does."""
        self._child_is_due_until = time.monotonic() + _START_SECONDS if is_parent else 0.0
        self._ports: frozenset[int] = frozenset()
        """The ports on which a deployment has been seen to listen in our network namespace."""
        self._looked_for: set[str] = set()
        self._listening: frozenset[int] = frozenset()
        self._looked_at = -_LOOK_SECONDS

    def added_to(self, snapshot: Snapshot) -> Snapshot:
        if not snapshot.deployments:
            return replace(snapshot, nothing_listens=self._awaits_child() or self._are_ports_closed())
        self._child_is_due_until = 0.0
        living = [deployment for deployment in snapshot.deployments if deployment.is_alive]
        for deployment in living:
            if deployment.run not in self._looked_for and _has_listened(deployment):
                self._looked_for.add(deployment.run)
                self._ports |= deployment.ports & _listening_ports()
        self._looked_for &= {deployment.run for deployment in living}
        if len(living) == len(snapshot.deployments):
            return snapshot
        taken = self._listening_lately().difference(*(deployment.ports for deployment in living))
        marked = (replace(d, is_port_taken=True) if d.ports & taken else d for d in snapshot.deployments)
        return replace(snapshot, deployments=tuple(marked))

    def _are_ports_closed(self) -> bool:
        return bool(self._ports) and not self._ports & self._listening_lately()

    def _awaits_child(self) -> bool:
        if time.monotonic() < self._child_is_due_until and any(map(_listens, psutil.Process().children(True))):
            self._child_is_due_until = 0.0
        return time.monotonic() < self._child_is_due_until

    def _listening_lately(self) -> frozenset[int]:
        if time.monotonic() - self._looked_at >= _LOOK_SECONDS:
            self._listening, self._looked_at = _listening_ports(), time.monotonic()
        return self._listening


def _has_listened(deployment: Deployment) -> bool:
    return any(process.identity.has_listened for process in deployment.local)


def _listens(process: psutil.Process) -> bool:
    return any(found.status == psutil.CONN_LISTEN for found in unless_gone(lambda: process.net_connections("tcp"), ()))


def _listening_ports() -> frozenset[int]:
    return frozenset(port for port, _ in sockets.listening())
