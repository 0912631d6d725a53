"""STALLSCOPE_ON_HANG=terminate: ends a deployment whose hang is proved, so that its supervisor starts it again."""

import contextlib
import json
import logging
import os
import signal
import threading
import time
from collections.abc import Iterable

from stallscope.incidents.ledger import Ledger
from stallscope.model.finding import Confidence, Status
from stallscope.model.snapshot import Deployment
from stallscope.sources.folder import JournalFolder
from stallscope.sources.journal import JournalFile
from stallscope.watch.reports import Assessment

log = logging.getLogger("stallscope")

MAX_PER_HOUR = 3
_FRONT_END_SECONDS = 10.0
_PEERS_SECONDS = 8.0


class Terminator:
    def __init__(self, folder: JournalFolder, ledger: Ledger) -> None:
        self._folder, self._ledger = folder, ledger
        self._due: dict[str, float] = {}
        self._refused: set[str] = set()

    @property
    def saw_a_hang(self) -> bool:
        return bool(self._due)

    def consider(self, assessment: Assessment, *, has_evidence: bool) -> None:
        deployment = assessment.scene.now
        incident = self._ledger.open_incident(deployment.run)
        is_proved = bool(assessment.findings) and assessment.findings[0].confidence is Confidence.PROVED
        if incident is None or incident.terminated or incident.id in self._refused:
            return
        # Once it is due it stays so: another node may end its ranks first, and leave ours hung.
        if not (incident.id in self._due or (is_proved and assessment.status is Status.HUNG)) or not has_evidence:
            return
        # The other nodes' sidecars want our ranks' stacks too.
        delay = _PEERS_SECONDS if any(process.origin for process in deployment.processes) else 0
        if deployment.taken < self._due.setdefault(incident.id, deployment.taken + delay):
            return
        if not self._ledger.store.works:
            self._refuse(incident.id, "its evidence cannot be stored. Fix STALLSCOPE_STATE_DIR")
        elif self._recent(deployment.name) >= MAX_PER_HOUR:
            self._refuse(incident.id, f"it was ended {MAX_PER_HOUR} times in the last hour. A restart is no cure")
        elif self._ledger.store.is_saved(incident.id):
            self._ledger.mark_terminated(deployment.run)
            threading.Thread(target=self._end, args=(deployment, incident.id), name="terminate", daemon=True).start()

    def _recent(self, name: str) -> int:
        """From the stored incidents, since the sidecar may restart with vLLM."""
        times = (each.terminated for each in self._ledger.store.summaries() if each.deployment == name)
        return sum(1 for at in times if at and time.time() - at < 3600)

    def _refuse(self, incident: str, reason: str) -> None:
        self._refused.add(incident)
        log.error("Not ending the hung deployment of incident %s: %s.", incident, reason)

    def _end(self, deployment: Deployment, incident: str) -> None:
        """A hung rank ignores SIGTERM. The front end is given time to see its engine die, and to end its helpers."""
        self._ledger.store.flush()
        log.error("%s", json.dumps({"event": "terminating", "incident": incident, "deployment": deployment.name}))
        files = {each.name: file for each in deployment.processes if (file := self._folder.journal(each))}
        _kill(files[process.name] for process in deployment.core if process.name in files)
        time.sleep(_FRONT_END_SECONDS)
        _kill(files.values())


def _kill(files: Iterable[JournalFile]) -> None:
    try:
        for file in files:
            _kill_holder(file)
    except OSError as error:
        advice = "The sidecar needs vLLM's PID namespace, and its UID or the capability KILL"
        log.error("Cannot end vLLM (%s). %s.", error.strerror, advice)


def _kill_holder(file: JournalFile) -> None:
    """The lock is asked again once the process is pinned, so that a PID that was reused is never hit."""
    if (pid := file.holder()) is None:
        return
    if not pid:
        raise PermissionError(0, "its processes are hidden")
    with contextlib.suppress(ProcessLookupError):
        pinned = os.pidfd_open(pid)
        try:
            if file.holder() == pid:
                signal.pidfd_send_signal(pinned, signal.SIGKILL)
        finally:
            os.close(pinned)
