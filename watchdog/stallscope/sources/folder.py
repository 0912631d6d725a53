"""Turns the folder of journals into a Snapshot."""

import contextlib
import copy
import os
import time
from pathlib import Path

from stallscope.model.snapshot import Deployment, Process, Snapshot
from stallscope.sources import deployments
from stallscope.sources.deployments import Run
from stallscope.sources.facts import DamagedJournal
from stallscope.sources.journal import UNREADABLE, JournalFile
from stallscope.sources.windows import GroupReader, Ring
from stallscope_probe.journal import layout


class JournalFolder:
    def __init__(self, path: Path, supervisor: str | None = None) -> None:
        """With `supervisor`, only the processes that one `stallscope run` started are seen."""
        self.path = path
        self.replaced: list[Process] = []
        self._supervisor = supervisor
        self._files: dict[str, JournalFile] = {}
        self._readers: dict[tuple[str, str], GroupReader] = {}
        self._progress: dict[str, list[float]] = {}
        self._names: dict[str, str] = {}

    def journal(self, process: Process) -> JournalFile | None:
        return self._files.get(process.identity.key)

    def rings(self) -> dict[tuple[str, str], Ring]:
        """As of the last reading, for other threads: by process key and group id."""
        return {
            (key, file.facts.group_ids[lane]): copy.copy(ring)
            for key, file in self._files.items()
            for lane, ring in file.rings.items()
            if lane in file.facts.group_ids
        }

    def read(self) -> Snapshot:
        taken, problems = time.monotonic(), list[str]()
        runs = deployments.runs_of(self._processes(problems))
        current = [run for run in runs if not any(deployments.is_replaced(run, by) for by in runs)]
        self.replaced = [process for run in runs if run not in current for process in run]
        keys = {run[0].identity.key for run in current}
        self._readers = {key: reader for key, reader in self._readers.items() if key[0] in keys}
        self._progress = {key: progress for key, progress in self._progress.items() if key in keys}
        self._names = {key: name for key, name in self._names.items() if key in keys}
        offset = time.time() - time.monotonic()
        named = ((self._name(run), deployments.with_names(self._with_operations(run))) for run in current)
        return Snapshot(tuple(Deployment(*each, taken, offset) for each in named), taken, offset, tuple(problems))

    def remove(self, process: Process) -> None:
        """Deletes the journal of a process that has ended."""
        if not process.alive and (file := self.journal(process)):
            for suffix in (layout.SUFFIX, layout.STOP_SUFFIX):
                with contextlib.suppress(OSError):
                    file.path.with_suffix(suffix).unlink()

    def _processes(self, problems: list[str]) -> list[Process]:
        listed = self._list(problems)
        holders: dict[str, int | None] = {}
        # Who lives is asked first, so that whatever a dead process did before it died is in this same reading.
        for key in sorted(listed | self._files.keys()):
            with _reporting(key, problems):
                file = self._files.get(key) or JournalFile(self.path / (key + layout.SUFFIX))
                holder = file.holder()
                if key in listed or holder is not None:  # a deleted journal stays readable while its writer lives
                    self._files[key], holders[key] = file, holder
        self._files = {key: self._files[key] for key in holders}
        processes = []
        for key, holder in holders.items():
            with _reporting(key, problems):
                processes.append(self._files[key].read(holder))
        return [p for p in processes if p.identity.roles and self._supervisor in (None, p.identity.supervisor)]

    def _list(self, problems: list[str]) -> set[str]:
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return set()
        except OSError as error:
            problems.append(f"Cannot list {self.path} ({error.strerror}). Check STALLSCOPE_DIR and its permissions.")
            return set()
        return {name.removesuffix(layout.SUFFIX) for name in names if name.endswith(layout.SUFFIX)}

    def _name(self, run: Run) -> str:
        """Two that live under one name are told apart by a suffix, which each keeps for life."""
        key, wanted = run[0].identity.key, run[0].identity.deployment
        if not self._names.get(key, "").startswith(wanted):
            taken = set(self._names.values())
            names = (wanted, *(f"{wanted}-{number}" for number in range(2, len(taken) + 2)))
            self._names[key] = next(name for name in names if name not in taken)
        elif wanted not in self._names.values() and all(process.phase == "loading" for process in run):
            self._names[key] = wanted
        return self._names[key]

    def _with_operations(self, run: Run) -> Run:
        key = run[0].identity.key
        progress = [process.progress for process in run if process.is_worker]
        standing, self._progress[key] = self._progress.get(key) == progress, progress
        places: dict[str, list[tuple[int, int]]] = {}
        for index, process in enumerate(run):
            for position, side in enumerate(process.groups):
                if side.id is not None and side.issued:
                    places.setdefault(side.id, []).append((index, position))
        rings = [list(self._files[process.identity.key].rings.values()) for process in run]
        groups = [list(process.groups) for process in run]
        for group, members in places.items():
            if (key, group) not in self._readers:
                self._readers[key, group] = GroupReader(groups[members[0][0]][members[0][1]].name)
            windows = self._readers[key, group].read([rings[i][p] for i, p in members], standing=standing)
            for (index, position), window in zip(members, windows, strict=True):
                groups[index][position] = groups[index][position]._replace(operations=window)
        return [process._replace(groups=tuple(sides)) for process, sides in zip(run, groups, strict=True)]


class _reporting(contextlib.AbstractContextManager[None]):
    """One bad file becomes a blind spot, and the others stay watched."""

    def __init__(self, key: str, problems: list[str]) -> None:
        self._key, self._problems = key, problems

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, UNREADABLE):
            return False
        if not isinstance(error, FileNotFoundError):
            reason = error.strerror if isinstance(error, OSError) else "its content is not valid"
            reason = str(error) if isinstance(error, DamagedJournal) else reason
            self._problems.append(f"Cannot read the journal {self._key}{layout.SUFFIX}: {reason}.")
        return True
