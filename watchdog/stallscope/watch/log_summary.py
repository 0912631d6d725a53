"""Writes a summary of each outage into a log, since the log may be all that is left of a pod."""

import fcntl
import json
import logging
import os
import stat
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from stallscope.incidents.outlet import Outlet
from stallscope.incidents.store import IncidentStore
from stallscope.model.diagnosis import Incident
from stallscope.model.snapshot import Deployment, Process
from stallscope_probe.journal import layout

log = logging.getLogger("stallscope")

_EVIDENCE_SECONDS = 5.0
_TOO_OLD_SECONDS = 3600
_HEARTBEAT_SECONDS = 1.5
_RELAY_SECONDS = 2.0

Records = Sequence[tuple[int, str]]
"""Log records, each as its level and its text."""


class LogSummaries(Outlet):
    def __init__(
        self,
        store: IncidentStore,
        name: str,
        records_of: Callable[[Incident], Records],
        write: Callable[[str, Records], bool],
    ) -> None:
        """`write` takes a deployment's name and the records, and returns whether they are in the log."""
        super().__init__(store)
        self.name, self._records_of, self._write = name, records_of, write

    def _deliver(self) -> None:
        """Each start that fails gets a summary, since a restarted container has a new log."""
        now = time.time()
        for summary in reversed(self._store.summaries()):
            if not summary.events or now - summary.events[-1].time > _TOO_OLD_SECONDS:
                continue
            failures = summary.failed_starts.values()
            if not failures or self._store.note(summary.id, self.name) == str(len(failures)):
                continue
            incident, has_waited = self._store.get(summary.id), now - max(failures) > _EVIDENCE_SECONDS
            is_complete = incident and (incident.diagnosis.stack_groups or incident.terminated or has_waited)
            if incident and is_complete and self._write(incident.deployment, self._records_of(incident)):
                self._store.set_note(summary.id, self.name, str(len(failures)))


def to_own_log(deployment: str, records: Records) -> bool:
    for level, text in records:
        log.log(level, "%s", text.replace("\n", "\nstallscope: "))
    return True


class VllmLog:
    """Reaches vLLM's own log through the probe, which logs what it finds in a file beside its journal."""

    def __init__(self, folder: Path, deployments: Callable[[], Sequence[Deployment]]) -> None:
        self._folder, self._deployments = folder, deployments

    def write(self, name: str, records: Records) -> bool:
        """If the deployment has ended, its next start writes the records."""
        for deployment in (deployment for deployment in self._deployments() if deployment.name == name):
            # The probe's thread cannot run in a process that is stopped or holds the GIL.
            able = (p for p in deployment.local if p.alive and deployment.taken - p.heartbeat < _HEARTBEAT_SECONDS)
            for process in sorted(able, key=lambda process: process.identity.order):
                if self._is_read(process) and self.post(process, records):
                    deadline = time.monotonic() + _RELAY_SECONDS
                    while not self._is_read(process) and time.monotonic() < deadline:
                        time.sleep(0.05)
                    return self._is_read(process)
        return False

    def post(self, process: Process, records: Records) -> bool:
        """Leaves the records for this process, without blocking. Only its own user and root can."""
        flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            with open(os.open(self._path(process), flags), "w") as file:
                found = os.fstat(file.fileno())
                if not stat.S_ISREG(found.st_mode) or found.st_nlink > 1 or found.st_uid != process.identity.uid:
                    return False
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                file.writelines(f"{json.dumps(record)}\n" for record in records)
        except OSError:
            return False
        return True

    def _is_read(self, process: Process) -> bool:
        try:
            return self._path(process).stat().st_size == 0
        except OSError:
            return False

    def _path(self, process: Process) -> Path:
        return self._folder / (process.identity.key + layout.MESSAGES_SUFFIX)
