"""Keeps the folder's journals open, and tells which of its files are no process's own."""

import contextlib
import os
import re
from pathlib import Path

from stallscope.model.blind_spots import BlindSpot, Unseen
from stallscope.model.snapshot import Process
from stallscope.sources.facts import DamagedJournal
from stallscope.sources.journal import UNREADABLE, JournalFile
from stallscope_probe.journal import layout

_AS_A_PROBE_NAMES_IT = re.compile(r"\d{13}-[0-9a-f]{12}")


class JournalFiles:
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
