"""Gives the orders of STALLSCOPE_ON_HANG=rescue, and adds what the API servers did about them to the incident."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from stallscope.incidents.tracker import IncidentTracker
from stallscope.model.rescue import RescueAction
from stallscope.model.snapshot import Deployment, Process
from stallscope.rules import Assessment
from stallscope.settings import SettingsOf
from stallscope.sources.folder import JournalFolder
from stallscope_probe.journal import layout, orders
from stallscope_probe.journal.orders import Order, Ring

log = logging.getLogger("stallscope")

_RENEWAL_SECONDS = orders.LIFE_NS / 1e9 / 4
_ACKNOWLEDGEMENT_SECONDS = 5.0
_ACTIONS = {
    RescueAction.MOVED: "moved to another replica",
    RescueAction.FAILED: "ended with an error that clients retry",
    RescueAction.WRONG: "got tokens after the ranks had diverged, and ended with an error",
}


class Rescuer:
    """Only the loop's thread calls it."""

    def __init__(self, folder: JournalFolder, tracker: IncidentTracker, settings_of: SettingsOf) -> None:
        self._folder, self._tracker, self._settings_of = folder, tracker, settings_of
        self._started = time.monotonic_ns()
        # These two are by the key of a front end.
        self._given: dict[str, tuple[Order, float]] = {}
        self._noted: dict[str, int] = {}
        self._unheard_since: dict[str, float | None] = {}
        """By run, since when it has served without taking orders. None once that has been logged."""

    def give_orders(self, assessments: Sequence[Assessment]) -> None:
        given, self._given = self._given, {}
        living = [assessment for assessment in assessments if not assessment.context.now.has_ended_here]
        for assessment in (found for found in living if self._settings_of(found.context.now).on_hang == "rescue"):
            deployment = assessment.context.now
            self._warn_if_unheard(deployment)
            if not any(process.identity.rescue for process in deployment.local):
                continue
            order = self._order(assessment)
            for key in (p.identity.key for p in deployment.local if p.alive and not (p.is_worker or p.is_engine)):
                last, at = self._given[key] = given.get(key, (order, -_RENEWAL_SECONDS))
                if last != order or deployment.taken - at >= _RENEWAL_SECONDS:
                    self._write(key, order)
                    self._given[key] = order, deployment.taken
        self._noted = {key: serial for key, serial in self._noted.items() if key in self._given}
        runs = {assessment.context.now.run for assessment in living}
        self._unheard_since = {run: since for run, since in self._unheard_since.items() if run in runs}

    def withdraw_orders(self) -> None:
        for key in self._given:
            with contextlib.suppress(OSError):
                self._path(key).unlink()

    def note_actions(self, deployment: Deployment) -> None:
        """Those from before this sidecar's start were the earlier sidecar's to note."""
        for server in (process for process in deployment.local if process.identity.key in self._given):
            key, state, file = server.identity.key, server.identity.rescue, self._folder.journal(server)
            for done in file.rescued() if file and state and state.actions > self._noted.get(key, 0) else ():
                if done.serial > self._noted.get(key, 0) and done.at > self._started:
                    detail = f"{done.count} request{'s' * (done.count > 1)} of {server.name} {_ACTIONS[done.action]}"
                    self._tracker.add_event(deployment.run, done.action.value, detail, done.requests)
                self._noted[key] = max(done.serial, self._noted.get(key, 0))

    def _order(self, assessment: Assessment) -> Order:
        plan, context = assessment.rescue, assessment.context
        tp_groups = []
        for group, members in context.now.groups.items():
            if members[0].side.name == "tp" and group not in context.outlived and not context.now.is_starting:
                rings = [ring for member in members for ring in self._ring(member.process, group)]
                tp_groups += [(members[0].process.identity.replica, rings)] * (len(rings) > 1)
        return Order(
            drains=plan.drains,
            fails=plan.fails,
            avoid=sorted(plan.avoid),
            leave=sorted(plan.leave),
            lose=sorted(plan.lose),
            has_spare=plan.has_spare,
            wrong_since=[(replica, int(at * 1e9)) for replica, at in plan.wrong_since.items()],
            tp_groups=tp_groups,
        )

    def _ring(self, rank: Process, group: str) -> Iterator[Ring]:
        """A rank on another node has none here."""
        if file := self._folder.journal(rank):
            for lane, fact in file.facts.groups.items():
                if file.facts.group_ids.get(lane) == group:
                    yield rank.identity.key, lane, fact.ring, fact.capacity

    def _write(self, key: str, order: Order) -> None:
        """If this fails, no acknowledgement comes, and that is logged."""
        draft = self._folder.path / f".{os.urandom(8).hex()}"
        try:
            with open(draft, "xb") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(orders.encode(order, key))
            draft.rename(self._path(key))
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _path(self, key: str) -> Path:
        return self._folder.path / (key + layout.ORDERS_SUFFIX)

    def _warn_if_unheard(self, deployment: Deployment) -> None:
        if deployment.has_yet_to_serve or deployment.takes_orders:
            self._unheard_since.pop(deployment.run, None)
            return
        since = self._unheard_since.setdefault(deployment.run, deployment.taken)
        if since is not None and deployment.taken - since >= _ACKNOWLEDGEMENT_SECONDS:
            self._unheard_since[deployment.run] = None
            cure = (
                "Run the sidecar as root or as vLLM's user, and let it write to STALLSCOPE_DIR"
                if any(process.identity.rescue for process in deployment.processes)
                else "Set STALLSCOPE_ON_HANG=rescue for vLLM too, and use its Python front end. Its log may say more"
            )
            reason = "no API server of it takes orders, so rescue falls back to terminate-confirmed"
            log.warning("%s: %s. %s.", deployment.name, reason, cure)
