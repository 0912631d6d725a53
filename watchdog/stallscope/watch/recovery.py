"""STALLSCOPE_ON_HANG=terminate: ends a deployment whose hang is proved, so that its supervisor starts it again."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import psutil

from stallscope.incidents.event_log import log_event
from stallscope.incidents.tracker import IncidentTracker
from stallscope.model.snapshot import Deployment, Process
from stallscope.reports import Assessment
from stallscope.rules.earlier import is_proof
from stallscope.sources.folder import JournalFolder
from stallscope.sources.journal import JournalFile

log = logging.getLogger("stallscope")

MAX_PER_HOUR = 3
_FRONT_END_SECONDS = 10.0
_PEERS_SECONDS = 8.0


class _Due(NamedTuple):
    at: float
    keys: frozenset[str]
    """Of the hung processes."""


class Terminator:
    def __init__(self, folder: JournalFolder, tracker: IncidentTracker, max_per_hour: int = MAX_PER_HOUR) -> None:
        self._folder, self._tracker, self._max_per_hour = folder, tracker, max_per_hour
        self._due: dict[str, _Due] = {}
        self._ended: set[str] = set()
        self._refused: set[tuple[str, str]] = set()

    @property
    def saw_a_hang(self) -> bool:
        return bool(self._due)

    def consider(self, assessment: Assessment, *, has_evidence: bool, neighbours: Sequence[Deployment] = ()) -> None:
        deployment = assessment.context.now
        incident = self._tracker.open_incident(deployment.run)
        if incident is None or incident.id in self._ended:
            return
        # A hang stays due until the ranks serve again, since another node may end its ranks first and leave ours hung.
        if all(finding.outlived for finding in assessment.findings if is_proof(finding)):
            self._due.pop(incident.id, None)
        elif assessment.held:
            # The other nodes' sidecars want our ranks' stacks too.
            delay = _PEERS_SECONDS if any(process.origin for process in deployment.processes) else 0
            keys = frozenset(process.identity.key for process in assessment.held)
            self._due.setdefault(incident.id, _Due(deployment.taken + delay, keys))
        due = self._due.get(incident.id)
        if due is None or deployment.taken < due.at or not has_evidence:
            return
        hung = [process for process in deployment.local if process.identity.key in due.keys]
        if not any(process.alive for process in hung):
            return
        if not self._tracker.store.works:
            self._refuse(incident.id, "its evidence cannot be stored. Fix STALLSCOPE_STATE_DIR")
        elif not incident.terminated and self._recent(incident.deployment) >= self._max_per_hour:
            ended = f"it was ended {self._max_per_hour} times in the last hour (STALLSCOPE_KILLS_PER_HOUR)"
            self._refuse(incident.id, f"{ended}. A restart is no cure")
        elif self._tracker.store.is_saved(incident.id):
            if not incident.terminated:  # otherwise an earlier sidecar was itself ended before it could act
                self._tracker.mark_terminated(deployment.run)
            self._ended.add(incident.id)
            arguments = (incident.id, deployment, hung, neighbours, self._folder.journals())
            threading.Thread(target=self._end, args=arguments, name="terminate", daemon=True).start()

    def _recent(self, name: str) -> int:
        """From the stored incidents, since the sidecar may restart with vLLM."""
        times = (each.terminated for each in self._tracker.store.summaries() if each.deployment == name)
        return sum(1 for at in times if at and abs(time.time() - at) < 3600)

    def _refuse(self, incident: str, reason: str) -> None:
        """Logs each reason once. `consider` goes on trying, and acts once the reason is gone."""
        if (incident, reason) not in self._refused:
            self._refused.add((incident, reason))
            log.error("Not ending the hung deployment of incident %s: %s.", incident, reason)

    def _end(
        self,
        incident: str,
        deployment: Deployment,
        hung: list[Process],
        neighbours: Sequence[Deployment],
        journals: Mapping[str, JournalFile],
    ) -> None:
        """A hung rank ignores SIGTERM. The front end is given time to see its engine die, and to end its helpers."""
        self._tracker.store.flush()
        log_event(logging.ERROR, "terminating", incident=incident, deployment=deployment.name)
        front_ends = _files(_front_ends_of(hung, deployment, neighbours), journals)
        _kill(_files(hung, journals))
        time.sleep(_FRONT_END_SECONDS)
        _kill(front_ends)


def _files(processes: Iterable[Process], journals: Mapping[str, JournalFile]) -> list[JournalFile]:
    return [file for process in processes if (file := journals.get(process.identity.key))]


def _front_ends_of(hung: Sequence[Process], deployment: Deployment, neighbours: Sequence[Deployment]) -> list[Process]:
    """A front end shares no group or queue, and its launch id may be inherited, so the kernel's process tree decides.

    It is ended if it started a hung process and no engine or worker of another deployment. So are the API servers that
    it started.
    """
    above_hung = _ancestors(hung)
    above_others = _ancestors([p for each in neighbours if each.run != deployment.run for p in each.core])
    fronts = [p for p in deployment.local if p.pid and not (p.is_worker or p.is_engine or p.pid in above_others)]
    parents = {process.pid for process in fronts if process.pid in above_hung}
    return [process for process in fronts if process.pid in parents or not parents.isdisjoint(_ancestors([process]))]


def _ancestors(processes: Iterable[Process]) -> set[int]:
    found: set[int] = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found.update(parent.pid for parent in (psutil.Process(process.pid).parents() if process.pid else ()))
    return found


def _kill(files: Collection[JournalFile]) -> None:
    """All are marked before any is killed, since the first death may take the others with it."""
    for file in files:
        with contextlib.suppress(OSError):
            if pid := file.holder():
                os.kill(pid, 0)
                file.mark_kill()
    failures = set()
    for file in files:
        try:
            _kill_holder(file)
        except OSError as error:
            failures.add(error.strerror)
    for failure in failures:
        advice = "The sidecar needs vLLM's PID namespace, and its UID or the capability KILL"
        log.error("Cannot end vLLM (%s). %s.", failure, advice)


def _kill_holder(file: JournalFile) -> None:
    """The lock is asked again once the process is pinned, so that a PID that was reused is never hit."""
    if (pid := file.holder()) is None:
        return
    if not pid:
        raise PermissionError(0, "its processes are hidden")
    with contextlib.suppress(ProcessLookupError), contextlib.ExitStack() as stack:
        try:
            pinned = os.pidfd_open(pid)
            stack.callback(os.close, pinned)
            if file.holder() == pid:
                signal.pidfd_send_signal(pinned, signal.SIGKILL)
        except (AttributeError, OSError):  # this Python, kernel or seccomp profile has no pidfd
            if file.holder() == pid:
                os.kill(pid, signal.SIGKILL)
