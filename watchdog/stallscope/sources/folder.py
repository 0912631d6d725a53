"""Turns the folder of journals into a Snapshot."""

import contextlib
import copy
import os
import re
import time
from dataclasses import replace
from pathlib import Path

from stallscope.model.blind_spots import BlindSpot, Unseen
from stallscope.model.snapshot import Deployment, Process, Snapshot
from stallscope.sources import deployments
from stallscope.sources.deployments import Run
from stallscope.sources.facts import DamagedJournal
from stallscope.sources.journal import UNREADABLE, JournalFile
from stallscope.sources.windows import GroupReader, Ring
from stallscope_probe.journal import folder, layout
from stallscope_probe.journal.layout import is_lockstep

_STILL_SECONDS = 0.4
_JITTER_SECONDS = 0.05


class JournalFolder:
    def __init__(self, path: Path, supervisor: str | None = None) -> None:
        """With `supervisor`, only the processes that one `stallscope run` started are seen, and those they replaced."""
        self.path = path
        self.supervisor = supervisor
        self._files = _JournalFiles(path)
        self._last_read: dict[str, Process] = {}
        self._readers: dict[tuple[str, str], GroupReader] = {}
        self._progress: dict[str, list[float]] = {}
        self._names: dict[str, str] = {}
        self._offset = 0.0
        self._sorted: tuple[object, list[list[str]]] = None, []

    def journal(self, process: Process) -> JournalFile | None:
        return self._files.open.get(process.identity.key)

    def journals(self) -> dict[str, JournalFile]:
        return dict(self._files.open)

    def rings(self) -> dict[tuple[str, str], Ring]:
        """As of the last reading, for other threads: by process key and group id."""
        return {
            (key, file.facts.group_ids[lane]): copy.copy(ring)
            for key, file in self._files.open.items()
            for lane, ring in file.rings.items()
            if lane in file.facts.group_ids
        }

    def read(self) -> Snapshot:
        taken, problems = time.monotonic(), list[BlindSpot]()
        runs = self._runs(problems)
        own = [run for run in runs if any(self.supervisor in (None, p.identity.supervisor) for p in run)]
        is_replaced = {_key(run): any(deployments.is_replaced(run, by) for by in own) for run in runs}
        runs = [run for run in runs if is_replaced[_key(run)] or any(run is other for other in own)]
        readers, self._readers = self._readers, {}
        runs = [self._with_operations(run, readers) for run in runs]
        current = [run for run in runs if not is_replaced[_key(run)]]
        replaced = [run for run in runs if is_replaced[_key(run)]]
        self._last_read = {process.identity.key: process for run in runs for process in run}
        self._files.close_deleted({key for key, process in self._last_read.items() if process.alive})
        self._progress = {key: progress for key, progress in self._progress.items() if key in self._last_read}
        self._give_names(current)
        offset = self._wall_offset()

        def deployment(run: Run) -> Deployment:
            name = self._names.get(_key(run), run[0].identity.deployment)
            return Deployment(name, deployments.with_names(run), taken, offset)

        shown = tuple(self._with_successor(deployment(run), run, current) for run in current)
        return Snapshot(shown, taken, offset, tuple(problems), tuple(map(deployment, replaced)))

    def _wall_offset(self) -> float:
        """Wall clock less monotonic clock. It ignores jitter, so that a past event has one time in every diagnosis."""
        if abs((offset := time.time() - time.monotonic()) - self._offset) > _JITTER_SECONDS:
            self._offset = offset
        return self._offset

    def may_hide(self, run: str) -> bool:
        """Whether a run that the last reading did not give may yet be there: unreadable, or another supervisor's."""
        return self._files.listed is None or (run in self._files.listed and run not in self._last_read)

    @property
    def lacks_room(self) -> bool:
        return folder.lacks_room(str(self.path), for_a_start=False)

    def remove(self, process: Process) -> None:
        """Deletes the journal of a process that has ended."""
        if not process.alive and self.journal(process):
            folder.remove(str(self.path), process.identity.key)

    def _runs(self, problems: list[BlindSpot]) -> list[Run]:
        """A dead process whose journal was deleted is remembered while any of its run's journals remains."""
        found = {process.identity.key: process for process in self._files.read(problems)}
        there = self._files.listed or set()
        deleted = (p for key, p in self._last_read.items() if not p.alive and key not in found and key not in there)
        runs = self._sorted_into_runs({**found, **{process.identity.key: process for process in deleted}})
        return [run for run in runs if any(process.identity.key in found for process in run)]

    def _sorted_into_runs(self, processes: dict[str, Process]) -> list[Run]:
        """While all live and none has begun to end, the runs change only when a journal gains a fact."""
        if any(process.marks or not process.alive for process in processes.values()):
            return deployments.runs_of(processes.values())
        facts = ((process, self._files.open[key].facts) for key, process in processes.items())
        state = [(p.identity.key, own.edition, own.consumed, len(p.groups), len(p.channels)) for p, own in facts]
        if state != self._sorted[0]:
            self._sorted = state, [[p.identity.key for p in run] for run in deployments.runs_of(processes.values())]
        return [[processes[key] for key in run] for run in self._sorted[1]]

    def _give_names(self, runs: list[Run]) -> None:
        """Two that live under one name are told apart by a suffix, which the later keeps until the earlier is gone."""
        names = {_key(run): self._names.get(_key(run), "") for run in runs}
        for run in sorted(runs, key=lambda run: bool(names[_key(run)])):  # a restart comes first to a name that is free
            key, wanted = _key(run), run[0].identity.deployment
            taken = {name for other, name in names.items() if other != key}
            if wanted not in taken or not names[key].startswith(wanted):
                choices = (wanted, *(f"{wanted}-{number}" for number in range(2, len(taken) + 2)))
                names[key] = next(name for name in choices if name not in taken)
        self._names = names

    def _with_successor(self, deployment: Deployment, run: Run, runs: list[Run]) -> Deployment:
        successors = [other for other in runs if deployments.is_succeeded(run, other)]
        namesakes = [self._names[_key(other)] for other in successors if deployments.is_later_namesake(other, run)]
        return replace(deployment, succeeded=bool(successors), replaced_by=namesakes[-1] if namesakes else None)

    def _with_operations(self, run: Run, readers: dict[tuple[str, str], GroupReader]) -> Run:
        key = _key(run)
        progress = [process.progress for process in run if process.is_worker]
        standing, self._progress[key] = self._progress.get(key) == progress, progress
        standing = standing or not deployments.is_alive(run)
        may_cross = any(map(_may_have_crossed, run)) and time.monotonic() - max(progress, default=0) > _STILL_SECONDS
        rings = [list(file.rings.values()) if (file := self.journal(process)) else [] for process in run]
        places: dict[str, list[tuple[int, int]]] = {}
        for index, process in enumerate(run):
            for position, side in enumerate(process.groups if rings[index] else ()):
                if side.id is not None and side.issued:
                    places.setdefault(side.id, []).append((index, position))
        groups = [list(process.groups) for process in run]
        for group, members in places.items():
            reader = readers.get((key, group)) or GroupReader(groups[members[0][0]][members[0][1]].name)
            self._readers[key, group] = reader
            windows = reader.read([rings[i][p] for i, p in members], standing=standing, may_cross=may_cross)
            for (index, position), window in zip(members, windows, strict=True):
                groups[index][position] = groups[index][position]._replace(operations=window)
        return [process._replace(groups=tuple(sides)) for process, sides in zip(run, groups, strict=True)]


_AS_A_PROBE_NAMES_IT = re.compile(r"\d{13}-[0-9a-f]{12}")


class _JournalFiles:
    """Keeps the folder's journals open, and tells which of its files are no process's own."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.open: dict[str, JournalFile] = {}
        self.listed: set[str] | None = None
        """The keys in the folder at the last reading; None if it could not be listed."""

    def read(self, problems: list[BlindSpot]) -> list[Process]:
        """A journal that was deleted stays readable while its writer lives, and is read once more when it has died."""
        self.listed = self._list(problems)
        listed, holders = self.listed or set(), dict[str, int | None]()
        files = {}
        # Who lives is asked first, so that whatever a dead process did before it died is in this same reading.
        for key in sorted(listed | {key for key, file in self.open.items() if not file.is_final}):
            with _reporting(key, problems):
                files[key] = self.open.get(key) or JournalFile(self._path / (key + layout.SUFFIX))
                holders[key] = files[key].holder()
        self.open, processes = {key: files[key] for key in holders}, []
        for key, holder in holders.items():
            failures = list[BlindSpot]()
            with _reporting(key, failures):
                process = files[key].read(holder)
                if key not in listed and process.alive:
                    process = process._replace(blind=process.blind | {"journal"})
                processes.append(process)
            if holder is None and files[key].is_misnamed:
                processes = [process for process in processes if process.identity.key != key]
            else:
                problems += failures
            if failures and holder is None:
                del self.open[key]  # it may be a copy that is still being written
        return _without_copies(processes)

    def close_deleted(self, living: set[str]) -> None:
        """An open descriptor would keep a deleted journal's pages from vLLM."""
        self.open = {key: file for key, file in self.open.items() if key in living or key in (self.listed or ())}

    def _list(self, problems: list[BlindSpot]) -> set[str] | None:
        try:
            names = os.listdir(self._path)
        except FileNotFoundError:
            return set()
        except OSError as error:
            text = f"Cannot list {self._path} ({error.strerror}). Check STALLSCOPE_DIR and its permissions."
            problems.append(Unseen.JOURNAL_UNREADABLE.says(text))
            return None
        return {name.removesuffix(layout.SUFFIX) for name in names if name.endswith(layout.SUFFIX)}


def _without_copies(processes: list[Process]) -> list[Process]:
    """A hard link shares its journal's lock, and a copy of an older probe's journal does not hold its own name."""

    def likeness(process: Process) -> tuple[bool, bool, float]:
        return process.alive, bool(_AS_A_PROBE_NAMES_IT.fullmatch(process.identity.key)), process.heartbeat

    originals: dict[tuple[object, ...], Process] = {}
    for process in sorted(processes, key=likeness, reverse=True):
        identity = process.identity
        if identity.roles and identity.key.isprintable():
            originals.setdefault((identity.uid, identity.launch, identity.started), process)
    return list(originals.values())


class _reporting(contextlib.AbstractContextManager[None]):
    """One bad file becomes a blind spot, and the others stay watched."""

    def __init__(self, key: str, problems: list[BlindSpot]) -> None:
        self._key, self._problems = key, problems

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, UNREADABLE):
            return False
        if not isinstance(error, FileNotFoundError):
            reason = error.strerror if isinstance(error, OSError) else "its content is not valid"
            reason = str(error) if isinstance(error, DamagedJournal) else reason
            text = f"Cannot read the journal {self._key}{layout.SUFFIX}: {reason}."
            self._problems.append(Unseen.JOURNAL_UNREADABLE.says(text))
        return True


def _may_have_crossed(process: Process) -> bool:
    groups = sum(1 for side in process.groups if side.issued and is_lockstep(side.name))
    return groups > 1 and process.runs_step


def _key(run: Run) -> str:
    return run[0].identity.key
