"""Ends a deployment whose hang is proved or, if so asked, confirmed, so that its supervisor starts it again."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import psutil

from stallscope.incidents.archive import BundleArchive
from stallscope.incidents.event_log import log_event
from stallscope.incidents.tracker import IncidentTracker
from stallscope.model.diagnosis import Incident
from stallscope.model.snapshot import Deployment, Process
from stallscope.rules import Assessment
from stallscope.sources.folder import JournalFolder
from stallscope.sources.journal import JournalFile
from stallscope.vllm import exposure

log = logging.getLogger("stallscope")

MAX_PER_HOUR = 3
_FRONT_END_SECONDS = 10.0
_PEERS_SECONDS = 8.0
_COPY_SECONDS = 10.0


class _Due(NamedTuple):
    at: float
    keys: frozenset[str]
    """Of the hung processes."""
    is_proved: bool = True


class Terminator:
    def __init__(
        self,
        folder: JournalFolder,
        tracker: IncidentTracker,
        max_per_hour: int = MAX_PER_HOUR,
        *,
        ends_confirmed: bool = False,
        archive: BundleArchive | None = None,
    ) -> None:
        self._folder, self._tracker, self._max_per_hour = folder, tracker, max_per_hour
        self._ends_confirmed, self._archive = ends_confirmed, archive
        self.results: Counter[tuple[str, str]] = Counter()
        """By deployment, and `ended` or the reason for a refusal."""
        self._warned_of: dict[str, str] = {}
        self._copy_deadlines: dict[str, float] = {}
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
        due = self._due_for(incident.id, assessment)
        if due is None or deployment.taken < due.at or not has_evidence:
            return
        hung = [process for process in deployment.local if process.identity.key in due.keys]
        if not any(process.alive for process in hung):
            return
        if not self._tracker.store.works:
            self._refuse(incident, "refused_unstored", "its evidence cannot be stored. Fix STALLSCOPE_STATE_DIR")
        elif not incident.terminated and self._recent(incident.deployment) >= self._max_per_hour:
            ended = f"it was ended {self._max_per_hour} times in the last hour (STALLSCOPE_KILLS_PER_HOUR)"
            self._refuse(incident, "refused_limit", f"{ended}. A restart is no cure")
        elif self._tracker.store.is_saved(incident.id) and not self._awaits_copy(incident.id, deployment.taken):
            if not incident.terminated:  # otherwise an earlier sidecar was itself ended before it could act
                reason = "the hang is proved" if due.is_proved else "it is hung, and its canary went unanswered"
                self._tracker.mark_terminated(deployment.run, reason)
            self._ended.add(incident.id)
            self.results[deployment.name, "ended"] += 1
            arguments = (incident.id, deployment, hung, neighbours, self._folder.journals())
            threading.Thread(target=self._end, args=arguments, name="terminate", daemon=True).start()

    def warn_of_restart(self, deployment: Deployment) -> None:
        """Once for each start, as soon as its config is known."""
        if deployment.run == self._warned_of.get(deployment.name) or not deployment.identity.config:
            return
        self._warned_of[deployment.name] = deployment.run
        for warning in exposure.restart_warnings(exposure.of_deployment(deployment)):
            log.warning("%s: %s", deployment.name, warning)

    def forget_closed(self, open_incidents: Collection[str]) -> None:
        """A suspicion that has cleared is due no more, and was no hang for the exit status."""
        for incident in [key for key, due in self._due.items() if not due.is_proved and key not in open_incidents]:
            if incident not in self._ended:
                del self._due[incident]

    def _due_for(self, incident: str, assessment: Assessment) -> _Due | None:
        """A proof stays due until the ranks serve again, since another node may end its ranks and leave ours hung."""
        deployment, earlier = assessment.context.now, self._due.get(incident)
        has_proof = assessment.is_proved
        hung = assessment.held if has_proof else assessment.confirmed if self._ends_confirmed else ()
        if earlier and (earlier.is_proved != has_proof or not (has_proof or hung)):
            del self._due[incident]
        if hung:
            # The other nodes' sidecars want our ranks' stacks too.
            delay = _PEERS_SECONDS if any(process.origin for process in deployment.processes) else 0
            keys = frozenset(process.identity.key for process in hung)
            self._due.setdefault(incident, _Due(deployment.taken + delay, keys, has_proof))
        return self._due.get(incident)

    def _awaits_copy(self, incident: str, now: float) -> bool:
        """The kill may take the state folder with it."""
        if self._archive is None or self._archive.is_copied(incident):
            return False
        return now < self._copy_deadlines.setdefault(incident, now + _COPY_SECONDS)

    def _recent(self, name: str) -> int:
        """From the stored incidents, since the sidecar may restart with vLLM."""
        times = (each.terminated for each in self._tracker.store.summaries() if each.deployment == name)
        return sum(1 for at in times if at and abs(time.time() - at) < 3600)

    def _refuse(self, incident: Incident, result: str, reason: str) -> None:
        """Logs each reason once. `consider` goes on trying, and acts once the reason is gone."""
        if (incident.id, result) not in self._refused:
            self._refused.add((incident.id, result))
            self.results[incident.deployment, result] += 1
            log.error("Not ending the hung deployment of incident %s: %s.", incident.id, reason)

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
        core = [process for process in hung if process.is_worker or process.is_engine]
        front_ends = _front_ends_of(core, deployment, neighbours)
        stuck = [process for process in front_ends if process in hung]  # one that is the culprit would never see it
        _kill(_files([*core, *stuck], journals))
        time.sleep(_FRONT_END_SECONDS)
        _kill(_files(front_ends, journals))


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
