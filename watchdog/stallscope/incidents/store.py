"""Incidents on disk: a folder each, which is there whole or not at all."""

import contextlib
import io
import logging
import os
import re
import shutil
import tarfile
import tempfile
import threading
import time
from dataclasses import fields, replace
from pathlib import Path

from pydantic import ValidationError

from stallscope.model.diagnosis import INCIDENT, Incident, IncidentSummary
from stallscope.model.finding import Confidence

log = logging.getLogger("stallscope")

MAX_INCIDENTS = 200
MAX_BYTES = 256 << 20
_FILE = "incident.json"
_ID = re.compile(r"\w[\w-]{0,80}", re.ASCII)


_MAX_UNSAVED = 16
_DRAFT_SECONDS = 3600


class IncidentStore:
    """Serves what it is given at once, and writes it when flushed, so that a slow disk delays no finding."""

    def __init__(self, folder: Path, max_incidents: int = MAX_INCIDENTS, max_bytes: int = MAX_BYTES) -> None:
        self._folder = folder
        self._limits = max_incidents, max_bytes
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        self._unsaved: dict[str, Incident] = {}
        self.works = True
        self.in_use: set[str] = set()
        """The ids of the incidents that are open here. They are kept whatever the limits."""
        self._notes: dict[str, dict[str, str | None]] = {}
        self._unsaved_notes: set[tuple[str, str]] = set()
        self._index: dict[str, IncidentSummary] = {}
        self._proved: set[str] = set()
        for incident in filter(None, map(self._load, self._names())):
            self._add_to_index(incident)
        with contextlib.suppress(OSError):  # earlier releases let every user read it
            folder.chmod(folder.stat().st_mode & ~0o077)

    def summaries(self) -> list[IncidentSummary]:
        """Newest first."""
        with self._lock:
            return sorted(self._index.values(), key=lambda summary: summary.opened, reverse=True)

    def get(self, incident_id: str) -> Incident | None:
        return self._unsaved.get(incident_id) or self._load(incident_id)

    def is_saved(self, incident_id: str) -> bool:
        return incident_id in self._index and incident_id not in self._unsaved

    def has_proof(self, incident_id: str) -> bool:
        return incident_id in self._proved

    def is_on_disk(self, incident_id: str) -> bool:
        """Whether some version of the incident is on disk, even if it is not the latest."""
        return os.path.exists(self._folder / incident_id / _FILE)

    def note(self, incident_id: str, name: str) -> str | None:
        """A short text that is kept beside the incident, and goes when the incident does."""
        notes = self._notes.setdefault(incident_id, {})
        if name not in notes:
            try:
                notes.setdefault(name, (self._folder / incident_id / name).read_text())
            except (OSError, ValueError):
                notes.setdefault(name, None)
        return notes[name]

    def set_note(self, incident_id: str, name: str, text: str) -> None:
        with self._lock:
            if incident_id not in self._index:
                return
            self._notes.setdefault(incident_id, {})[name] = text
            self._unsaved_notes.add((incident_id, name))
        if self._writing.acquire(blocking=False):  # otherwise the disk may be slow, and a later flush writes it
            try:
                self._write_notes()
            finally:
                self._writing.release()

    def put(self, incident: Incident) -> None:
        with self._lock:
            self._add_to_index(incident)
            self._unsaved[incident.id] = incident
            closed = [unsaved for unsaved in self._unsaved.values() if unsaved.closed]
            if len(closed) > _MAX_UNSAVED and not self.works:
                self._forget(min(closed, key=self._worth).id)

    def flush(self) -> None:
        with self._writing:
            try:
                pending = list(self._unsaved.values())
                for incident in pending:
                    self._write(incident)
                    with self._lock:
                        if self._unsaved.get(incident.id) is incident:
                            del self._unsaved[incident.id]
                self._write_notes()
                if pending:
                    self._prune()
                    self.works = True
            except OSError as error:
                if self.works:
                    advice = "They are kept in memory; set STALLSCOPE_STATE_DIR to a writable folder."
                    log.error("Cannot store incidents in %s (%s). %s", self._folder, error.strerror, advice)
                self.works = False

    def bundle(self, incident_id: str, extras: dict[str, str]) -> bytes | None:
        """The incident and the given texts, by file name, as a .tar.gz."""
        if (incident := self.get(incident_id)) is None:
            return None
        files = {_FILE: INCIDENT.dump_json(incident, indent=1), **{n: text.encode() for n, text in extras.items()}}
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w:gz") as tar:
            for name, content in files.items():
                entry = tarfile.TarInfo(f"{incident.id}/{name}")
                entry.size, entry.mtime = len(content), int(incident.opened)
                tar.addfile(entry, io.BytesIO(content))
        return archive.getvalue()

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except OSError:
            return []

    def _load(self, incident_id: str) -> Incident | None:
        if not _ID.fullmatch(incident_id):
            return None
        try:
            incident = INCIDENT.validate_json((self._folder / incident_id / _FILE).read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValidationError):
            log.warning("Skipping the incident %s: it is damaged, or from a newer stallscope.", incident_id)
            return None
        return incident if incident.id == incident_id else None

    def _write(self, incident: Incident) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        draft, final = Path(tempfile.mkdtemp(prefix=".draft-", dir=self._folder)), self._folder / incident.id
        try:
            with open(draft / _FILE, "wb", opener=_private) as file:
                file.write(INCIDENT.dump_json(incident, indent=1))
                file.flush()
                os.fsync(file.fileno())
            if final.exists():
                (draft / _FILE).replace(final / _FILE)
            else:
                draft.rename(final)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _write_notes(self) -> None:
        """A note that cannot be written is tried again later. Losing one only means that something is sent twice."""
        with self._lock:
            unsaved = {key: self._notes[key[0]][key[1]] for key in self._unsaved_notes}
        for (incident_id, name), text in unsaved.items():
            with contextlib.suppress(OSError):
                with open(draft := self._folder / incident_id / f".{name}", "w", opener=_private) as file:
                    file.write(text or "")
                draft.replace(draft.with_name(name))
                with self._lock:
                    if self._notes.get(incident_id, {}).get(name) == text:
                        self._unsaved_notes.discard((incident_id, name))

    def _add_to_index(self, incident: Incident) -> None:
        self._index[incident.id] = _summary(incident)
        if any(finding.confidence is Confidence.PROVED for finding in incident.diagnosis.findings):
            self._proved.add(incident.id)

    def _forget(self, incident_id: str) -> None:
        for kept in (self._index, self._unsaved, self._notes):
            kept.pop(incident_id, None)
        self._proved.discard(incident_id)
        self._unsaved_notes = {key for key in self._unsaved_notes if key[0] != incident_id}

    def _worth(self, summary: IncidentSummary) -> tuple[bool, bool, float]:
        """An outage is worth most, then a proof, then a suspicion that cleared. Among equals the newer is."""
        return summary.stopped_serving is not None, summary.id in self._proved, summary.opened

    def _prune(self) -> None:
        max_incidents, max_bytes = self._limits
        summaries, total = self.summaries(), 0
        # Whatever it is worth, an incident that has only just closed is still linked to, and still being sent.
        recent = {
            summary.id
            for summary in sorted(summaries, key=lambda s: s.closed or 0, reverse=True)[: max_incidents // 10]
        }

        def rank(summary: IncidentSummary) -> tuple[object, ...]:
            return summary.id in self.in_use, summary.closed is None, summary.id in recent, self._worth(summary)

        for position, summary in enumerate(sorted(summaries, key=rank, reverse=True)):
            with contextlib.suppress(OSError):
                total += (self._folder / summary.id / _FILE).stat().st_size
            if position and (position >= max_incidents or total > max_bytes) and summary.id not in self.in_use:
                shutil.rmtree(self._folder / summary.id, ignore_errors=True)
                with self._lock:
                    self._forget(summary.id)
        for draft in self._folder.glob(".draft-*"):  # left by a sidecar that was killed as it wrote
            with contextlib.suppress(OSError):
                if time.time() - draft.stat().st_mtime > _DRAFT_SECONDS:
                    shutil.rmtree(draft)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _summary(incident: Incident) -> IncidentSummary:
    summary = IncidentSummary(**{field.name: getattr(incident, field.name) for field in fields(IncidentSummary)})
    return replace(summary, events=tuple(replace(event, stack_groups=()) for event in summary.events))
