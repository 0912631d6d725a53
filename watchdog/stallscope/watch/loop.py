"""The one owner of the sidecar's state. Each turn reads, assesses, files and expires, and then publishes a view."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from stallscope.incidents.outlet import Outlet
from stallscope.incidents.tracker import IncidentTracker
from stallscope.model.blind_spots import BlindSpot, Unseen
from stallscope.model.diagnosis import Tally
from stallscope.model.snapshot import Deployment, Snapshot
from stallscope.rules import Assessment, RuleContext
from stallscope.settings import SettingsOf
from stallscope.sources.reading import Reading
from stallscope.watch.canaries import CanariesByAddress
from stallscope.watch.error_log import ErrorLog
from stallscope.watch.filing import IncidentFiler
from stallscope.watch.recovery import Terminator
from stallscope.watch.rescue import Rescuer
from stallscope.watch.snapshot_reader import SnapshotReader, is_troubled

_SETTLED_SECONDS = 20.0
_SHORT_SECONDS = 10 * 60
_LONG_SECONDS = 24 * 3600

Result = TypeVar("Result")


@dataclass(frozen=True)
class View:
    """What one turn found. Nothing in it changes afterwards, so any thread may read it."""

    reading: Reading = field(default_factory=Reading)
    assessments: tuple[Assessment, ...] = ()
    problems: tuple[BlindSpot, ...] = ()
    tally: Tally = field(default_factory=lambda: Tally({}, {"py-spy": True, "psutil": True}))
    """The part that the loop counts. Its `ongoing` has every open incident that keeps a deployment from serving."""


class Loop:
    """Other threads read `view` and write to `inbox`. All else is for the thread whose turn it is."""

    def __init__(
        self,
        reader: SnapshotReader,
        tracker: IncidentTracker,
        settings_of: SettingsOf,
        outlets: Sequence[Outlet],
        *,
        attaches: bool,
    ) -> None:
        self.view, self.inbox = View(), Inbox()
        self.terminator = Terminator(reader.folder, tracker, settings_of, outlets)
        self.rescuer = Rescuer(reader.folder, tracker, settings_of)
        self._reader, self._tracker, self._canaries = reader, tracker, CanariesByAddress(settings_of)
        self._filer = IncidentFiler(reader, tracker, self.terminator, self.inbox.wake)
        self._sources_up = self.view.tally.sources_up
        self._attached: Sequence[Assessment] | None = None if attaches else ()
        """The vLLMs without a probe. None until they have been sampled once."""
        self._errors = ErrorLog()

    @property
    def is_gathering(self) -> bool:
        return self._filer.is_gathering

    def turn_if_due(self) -> None:
        self.inbox.deliver()
        if not self._reader.finds_nothing_new():
            self.turn()

    def turn(self) -> None:
        self.inbox.deliver()
        contexts = self._reader.next()
        snapshot, attached = self._reader.snapshot, self._attached or ()
        in_sight = [*snapshot.deployments, *(assessment.context.now for assessment in attached)]
        runs = {deployment.run for deployment in in_sight}

        def is_gone(run: str) -> bool:
            return run not in runs and not self._may_hide(run)

        self._filer.file_replaced(snapshot, is_gone)
        for deployment in in_sight:
            self._tracker.hand_over_outage(deployment, is_gone)
        self._tracker.close_gone({deployment.name for deployment in in_sight}, is_gone)
        probed, problems = [], snapshot.problems
        for context in contexts:
            try:
                self.rescuer.note_actions(context.now)
                probed.append(self._filer.file(self._with_canary(context), snapshot))
                self.adopt_sources(probed[-1].context.evidence.sources_up)
            except Exception as error:  # what one deployment's journals or peers say must not hide the others
                problems += (
                    Unseen.RULES_FAILED.says(
                        f"{context.now.name} cannot be diagnosed, because of an internal error. See the sidecar's log."
                    ),
                )
                self._errors.add(
                    error, "stallscope hit an internal error while it diagnosed one deployment. Please report this."
                )
        assessments = (*probed, *(self._filer.file_unprobed(each, snapshot) for each in attached))
        self.rescuer.give_orders(probed)
        self._canaries.follow(probed)
        self._reader.alarmed = frozenset(each.context.now.run for each in probed if self._is_alarming(each))
        opened, hangs, kills = dict(self._tracker.opened), dict(self._tracker.hangs), dict(self.terminator.results)
        # An outage in journals that another `stallscope run` watches is that sidecar's to report.
        down = tuple(i for i in self._tracker.down if not in_sight or i.runs[-1] in runs or is_gone(i.runs[-1]))
        tally = Tally(opened, self._sources_up, hangs=hangs, terminations=kills, ongoing=down)
        self.view = View(self._reader.latest, assessments, problems, tally)
        self.terminator.follow_up()
        self._filer.forget(assessments)
        self._remove_expired(probed, snapshot)

    def adopt_sources(self, sources_up: Mapping[str, bool]) -> None:
        self._sources_up = {**self._sources_up, **sources_up}

    def adopt_attached(self, assessments: Sequence[Assessment]) -> None:
        self._attached = assessments

    def remove_stopped(self) -> None:
        for deployment in (*self._reader.snapshot.replaced, *self.without_incident()):
            self._remove(deployment)

    def _with_canary(self, context: RuleContext) -> RuleContext:
        canary = self._canaries.latest(context.now.run)
        return replace(context, canary=canary) if canary else context

    def _remove_expired(self, assessments: list[Assessment], snapshot: Snapshot) -> None:
        ended = [found for found in assessments if found.context.now.has_ended_here]
        for assessment in ended:
            deployment, incident = assessment.context.now, self._tracker.open_incident(assessment.context.now.run)
            is_down = assessment.state.is_down or bool(incident and incident.down_since)
            if _has_expired(deployment, snapshot.deployments, is_down=is_down):
                self._tracker.set_down(deployment.run, False)
            elif not self._reader.folder.lacks_room:
                continue
            self._remove(deployment)
        for deployment in snapshot.replaced:
            self._remove(deployment)

    def without_incident(self) -> list[Deployment]:
        """The deployments that had no fault in their present start."""
        return [d for d in self.view.reading.snapshot.deployments if not self._tracker.remembered(d.run).cause]

    def _remove(self, deployment: Deployment) -> None:
        """A run's journals go together, since a part of them could make a stop look like a crash."""
        if deployment.has_ended_here and not self._filer.needs_journals(deployment.run):
            for process in (*deployment.local, *deployment.retired):
                self._reader.folder.remove(process)

    def _may_hide(self, run: str) -> bool:
        return self._attached is None or self._reader.folder.may_hide(run)

    def _is_alarming(self, assessment: Assessment) -> bool:
        """An old proof needs no more readings, unless the ranks have outlived it and may stall anew."""
        if not self._reader.mesh.has_peers:
            return False
        present = [finding for finding in assessment.findings if not finding.outlived]
        if any(finding.is_proof for finding in assessment.findings):
            incident = self._tracker.open_incident(assessment.context.now.run)
            changed = max(event.time for event in incident.events) if incident and incident.events else 0.0
            if abs(time.time() - changed) < _SETTLED_SECONDS:
                return True
        return not assessment.is_proved and (bool(present) or is_troubled(assessment.context.now))


class Inbox:
    """Other threads' results for the loop. Only the latest for each receiver is kept, in case the loop is stuck."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._results: dict[Callable[[Any], None], Any] = {}
        self._woken = threading.Event()

    def put(self, receiver: Callable[[Result], None], result: Result) -> None:
        """The loop calls `receiver(result)` at the start of its next turn."""
        with self._lock:
            self._results[receiver] = result

    def deliver(self) -> None:
        with self._lock:
            results, self._results = self._results, {}
        for receiver, result in results.items():
            receiver(result)

    def wake(self) -> None:
        """Has the loop take its next turn now."""
        self._woken.set()

    def wait(self, seconds: float) -> None:
        self._woken.wait(seconds)
        self._woken.clear()


def _has_expired(deployment: Deployment, others: Sequence[Deployment], *, is_down: bool) -> bool:
    """The journals of an outage are kept for a day, unless another deployment started about then or later."""
    ended = max(process.heartbeat for process in deployment.local)
    starts = (min(p.identity.started for p in other.local) for other in others if not other.has_ended_here)
    awaits_restart = is_down and all(start < ended - _SHORT_SECONDS for start in starts)
    # abs(), since the monotonic times in a journal from before a reboot may lie ahead of ours.
    return abs(deployment.taken - ended) > (_LONG_SECONDS if awaits_restart else _SHORT_SECONDS)
