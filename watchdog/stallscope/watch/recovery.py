"""Kills a deployment whose hang is proved or, if so asked, confirmed, so that its supervisor starts it again."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from stallscope.background import in_background
from stallscope.incidents import outlet
from stallscope.incidents.archive import BundleArchive
from stallscope.incidents.event_log import log_event
from stallscope.incidents.outlet import Outlet
from stallscope.incidents.tracker import IncidentTracker
from stallscope.model.snapshot import Deployment, Process
from stallscope.rules import Assessment
from stallscope.settings import Settings, SettingsOf
from stallscope.sources.folder import JournalFolder
from stallscope.sources.journal import JournalFile
from stallscope.vllm import exposure
from stallscope.watch import signals

log = logging.getLogger("stallscope")

PRIVILEGES = (
    "The sidecar needs vLLM's PID namespace, and vLLM's UID or the capability KILL. With Compose, add privileges.yaml"
)
_PEERS_SECONDS = 8.0
_COPY_SECONDS = 10.0
_LAST_WORD_SECONDS = 3.0
_FRONT_END_SECONDS = 10.0
_EXIT_SECONDS = 60.0  # a process that frees a GPU's memory, or dumps core, is slow to go
_ORDER_SECONDS = 1.0  # by then an API server that is able to has failed its requests
_LOOK_SECONDS = 0.05


class _Due(NamedTuple):
    incident: str
    at: float
    keys: frozenset[str]
    """The keys of the hung processes."""
    is_proved: bool
    spares_others: bool
    """Rescue keeps the deployment's other replicas, and its front ends."""


class _Kill(NamedTuple):
    deployment: str
    spares_others: bool
    survivors: Future[list[str]]


class Terminator:
    """The loop's thread calls it. Each kill has a thread of its own, which only completes a future."""

    def __init__(
        self, folder: JournalFolder, tracker: IncidentTracker, settings_of: SettingsOf, outlets: Sequence[Outlet]
    ) -> None:
        self._folder, self._tracker, self._settings_of, self._outlets = folder, tracker, settings_of, outlets
        self.results: Counter[tuple[str, str]] = Counter()
        """By deployment, and by `ended`, `failed` or the reason for a refusal."""
        self._warned_of: dict[str, str] = {}
        # The rest is by run, since one incident may cover several starts.
        self._due: dict[str, _Due] = {}
        self._copy_deadlines: dict[str, float] = {}
        self._killed: set[str] = set()
        self._under_way: dict[str, _Kill] = {}
        self._refused: set[tuple[str, str]] = set()

    @property
    def saw_a_hang(self) -> bool:
        return bool(self._due)

    def warn_of_obstacles(self, deployment: Deployment) -> None:
        """Says what would keep a kill from helping. It does so once for each start, as soon as its config is known."""
        is_new = deployment.run != self._warned_of.get(deployment.name) and deployment.identity.config
        if is_new and deployment.is_alive and self._settings_of(deployment).on_hang != "report":
            self._warned_of[deployment.name] = deployment.run
            if obstacle := signals.obstacle(self._files(deployment.local)):
                log.error("STALLSCOPE_ON_HANG cannot kill %s, since %s. %s.", deployment.name, obstacle, PRIVILEGES)
            for warning in exposure.restart_warnings(exposure.of_deployment(deployment)):
                log.warning("%s: %s", deployment.name, warning)

    def consider(self, assessment: Assessment, *, has_evidence: bool, neighbours: Sequence[Deployment]) -> None:
        deployment, settings = assessment.context.now, self._settings_of(assessment.context.now)
        incident = self._tracker.open_incident(deployment.run)
        if settings.on_hang == "report" or incident is None or deployment.run in {*self._killed, *self._under_way}:
            return
        due = self._due_for(incident.id, assessment, settings)
        if due is None or deployment.taken < due.at or not has_evidence or _awaits_api_servers(assessment, due):
            return
        hung = [process for process in deployment.local if process.identity.key in due.keys]
        if not any(process.alive for process in hung):
            return
        # An earlier sidecar may have decided on this kill, and been stopped itself before it could act.
        is_decided = any(event.event == "terminating" for event in incident.events_of_start())
        if obstacle := signals.obstacle(self._files(hung)):
            self._refuse(deployment, "refused_unprivileged", f"{obstacle}. {PRIVILEGES}")
        elif not self._tracker.store.works:
            self._refuse(deployment, "refused_unstored", "its evidence cannot be stored. Fix STALLSCOPE_STATE_DIR")
        elif not (is_decided or due.spares_others) and self._recent_kills(deployment.name) >= settings.kills_per_hour:
            killed = f"it was killed {settings.kills_per_hour} times in the last hour (STALLSCOPE_KILLS_PER_HOUR)"
            self._refuse(deployment, "refused_limit", f"{killed}. Restarting does not seem to help")
        elif self._tracker.store.is_saved(incident.id) and not self._awaits_copy(incident.id, deployment):
            reason = "the hang is proved" if due.is_proved else "it is hung, and its canary went unanswered"
            if due.spares_others:
                del self._due[deployment.run]
                self._copy_deadlines.pop(deployment.run, None)
                why = "its fault is proved" if due.is_proved else reason
                for replica in sorted({process.identity.replica for process in hung}):
                    self._tracker.add_event(deployment.run, "replica_killed", f"replica {replica}, since {why}")
            else:
                self._killed.add(deployment.run)
                if not is_decided:
                    self._tracker.mark_terminated(deployment.run, reason)
            kill = partial(self._kill, due, deployment, hung, neighbours, self._folder.journals())
            survivors = in_background("terminate", kill, on_error=[process.name for process in hung if process.alive])
            self._under_way[deployment.run] = _Kill(deployment.name, due.spares_others, survivors)

    def follow_up(self) -> None:
        """Counts the kills that have finished, and forgets suspicions that have cleared."""
        for run in [run for run, kill in self._under_way.items() if kill.survivors.done()]:
            kill = self._under_way.pop(run)
            result = "replica_killed" if kill.spares_others else "ended"
            self.results[kill.deployment, "failed" if kill.survivors.result() else result] += 1
            if survivors := ", ".join(kill.survivors.result()):
                problem = (
                    f"{survivors} still ran {_EXIT_SECONDS:.0f} s after the kill. Restart the container or the node"
                )
                log.error("Could not kill %s: %s.", kill.deployment, problem)
                self._tracker.add_event(run, "termination_failed", problem)
        for run, due in list(self._due.items()):
            if not (due.is_proved or run in self._killed or due.incident in self._tracker.store.in_use):
                del self._due[run]

    def _due_for(self, incident: str, assessment: Assessment, settings: Settings) -> _Due | None:
        """A proof stays due until the ranks serve again, since another node may kill its ranks and leave ours hung."""
        deployment, is_proved, plan = assessment.context.now, assessment.is_proved, assessment.rescue
        confirmed = () if settings.on_hang == "terminate" else assessment.confirmed
        hung, earlier = assessment.held if is_proved else confirmed, self._due.get(deployment.run)
        if plan.keeps_others or (plan.doomed and settings.on_hang == "rescue"):
            hung, is_proved = plan.doomed if settings.on_hang == "rescue" else (), plan.is_proved
        kind = (incident, is_proved, plan.keeps_others)
        if earlier and (
            (earlier.incident, earlier.is_proved, earlier.spares_others) != kind or not (is_proved or hung)
        ):
            del self._due[deployment.run]
            self._copy_deadlines.pop(deployment.run, None)
        if hung:
            # The other nodes' sidecars want our ranks' stacks too.
            delay = _PEERS_SECONDS if any(process.origin for process in deployment.processes) else 0
            keys = frozenset(process.identity.key for process in hung)
            self._due.setdefault(deployment.run, _Due(incident, deployment.taken + delay, keys, *kind[1:]))
        return self._due.get(deployment.run)

    def _awaits_copy(self, incident: str, deployment: Deployment) -> bool:
        """The kill may take the state folder with it, so the bundle gets fresh tries, whatever failed before."""
        archive = next((archive for archive in self._outlets if isinstance(archive, BundleArchive)), None)
        if archive is None or not archive.lacks(incident):
            return False
        if deployment.run not in self._copy_deadlines:
            archive.retry_now()
        return deployment.taken < self._copy_deadlines.setdefault(deployment.run, deployment.taken + _COPY_SECONDS)

    def _recent_kills(self, name: str) -> int:
        """Counts them in the stored incidents, since the sidecar may restart with vLLM."""
        events = (event for kept in self._tracker.store.summaries() if kept.deployment == name for event in kept.events)
        return sum(event.event == "terminating" and abs(time.time() - event.time) < 3600 for event in events)

    def _refuse(self, deployment: Deployment, result: str, reason: str) -> None:
        """Reports each reason once. `consider` goes on trying, and acts once the reason is gone."""
        if (deployment.run, result) not in self._refused:
            self._refused.add((deployment.run, result))
            self.results[deployment.name, result] += 1
            log.error("Not killing the hung deployment %s, since %s.", deployment.name, reason)
            self._tracker.add_event(deployment.run, "termination_refused", reason)

    def _files(self, processes: Iterable[Process]) -> list[JournalFile]:
        return [file for process in processes if (file := self._folder.journal(process))]

    def _kill(
        self,
        due: _Due,
        deployment: Deployment,
        hung: list[Process],
        neighbours: Sequence[Deployment],
        journals: dict[str, JournalFile],
    ) -> list[str]:
        """Returns the survivors. A hung rank ignores SIGTERM, while a front end ends by itself once its engine dies."""

        def living(processes: Iterable[Process]) -> dict[str, JournalFile]:
            files = ((process.name, journals.get(process.identity.key)) for process in processes)
            return {name: file for name, file in files if file and file.holder() is not None}

        self._tracker.store.flush()
        event = "replica_killed" if due.spares_others else "terminating"
        log_event(logging.ERROR, event, incident=due.incident, deployment=deployment.name)
        core = [process for process in hung if process.is_worker or process.is_engine]
        front_ends = [] if due.spares_others else signals.front_ends_of(core, deployment, neighbours)
        stuck = [process for process in front_ends if process in hung]  # one that is the culprit would never see it
        for victims, seconds in (([*core, *stuck], _FRONT_END_SECONDS), (front_ends, _EXIT_SECONDS)):
            if living(victims):
                outlet.flush(self._outlets, _LAST_WORD_SECONDS)  # the container may end, and this sidecar with it
                signals.kill(living(victims).values())
            for _ in range(round(seconds / _LOOK_SECONDS)):
                if not living([*core, *front_ends]):
                    break
                time.sleep(_LOOK_SECONDS)
        return list(living([*core, *front_ends]))


def _awaits_api_servers(assessment: Assessment, due: _Due) -> bool:
    """Clients should get rescue's error and not vLLM's. A replica may die only once no API server would use it."""
    deployment, plan = assessment.context.now, assessment.rescue
    states = [server.identity.rescue for server in deployment.api_servers if server.identity.rescue]
    if due.spares_others:
        return not all(plan.lose.issubset(state.lost) for state in states)
    return plan.fails and not all(state.fails for state in states) and deployment.taken < due.at + _ORDER_SECONDS
