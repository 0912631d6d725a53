"""Keeps a copy of each incident's bundle elsewhere, since the state folder may die with its pod."""

import hashlib
import importlib.util
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from pydantic import TypeAdapter

from stallscope.incidents.store import IncidentStore
from stallscope.model.diagnosis import Incident, IncidentSummary

log = logging.getLogger("stallscope")

_NOTE = "copied"
_LONGEST_BACK_OFF_SECONDS = 60.0
_INCIDENT = TypeAdapter(Incident)


class BundleArchive:
    def __init__(self, store: IncidentStore, url: str, reports: Callable[[Incident], dict[str, str]]) -> None:
        """`reports` gives the texts that go into a bundle, by file name."""
        self._store, self._url, self._reports = store, url, reports
        self._put: Callable[[str, bytes], object] | None = None
        self._copied: dict[str, IncidentSummary] = {}
        """The store makes a new summary at each change, so this tells which version was copied."""
        self._copying = threading.Lock()
        self._back_off = self._retry_at = 0.0
        self.works = True

    def is_copied(self, incident_id: str) -> bool:
        """In its latest version."""
        return any(each is self._copied.get(incident_id) for each in self._store.summaries())

    def copy(self) -> None:
        """All that has changed, the newest first. It may block for as long as the network does."""
        with self._copying:
            if time.monotonic() < self._retry_at:
                return
            try:
                while changed := [each for each in self._store.summaries() if self._copied.get(each.id) is not each]:
                    self._copy(changed[0])
            except Exception as error:
                self._failed(error)
            self._copied = {
                each.id: self._copied[each.id] for each in self._store.summaries() if each.id in self._copied
            }

    def flush(self, seconds: float) -> None:
        """For a sidecar that is about to end. What is left is copied by the next."""
        self._retry_at = 0.0
        thread = threading.Thread(target=self.copy, name="archive", daemon=True)
        thread.start()
        thread.join(seconds)

    def _copy(self, summary: IncidentSummary) -> None:
        if incident := self._store.get(summary.id):
            version = hashlib.sha256(self._url.encode() + _INCIDENT.dump_json(incident)).hexdigest()
            is_there = self._store.note(incident.id, _NOTE) == version
            if not is_there and (bundle := self._store.bundle(incident.id, self._reports(incident))):
                self._put = self._put or _open(self._url)
                self._put(f"stallscope-{incident.id}.tar.gz", bundle)
                self._store.set_note(incident.id, _NOTE, version)
                self.works, self._back_off = True, 0.0
        self._copied[summary.id] = summary

    def _failed(self, error: Exception) -> None:
        if self.works:
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            log.error(
                "Cannot copy a bundle (%s). Check STALLSCOPE_BUNDLE_URL and its credentials; it is tried again.", reason
            )
        self.works, self._back_off = False, min(_LONGEST_BACK_OFF_SECONDS, 2 * self._back_off or 1.0)
        self._retry_at = time.monotonic() + self._back_off


def check_url(url: str) -> None:
    parts = urlsplit(url)
    if parts.scheme == "file" and (parts.netloc not in ("", "localhost") or not parts.path.startswith("/")):
        raise ValueError("a folder needs three slashes, as in file:///mnt/incidents")
    if parts.scheme != "file" and (parts.scheme not in ("s3", "gs") or not parts.hostname):
        raise ValueError("give file:///FOLDER, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX")
    if parts.scheme != "file" and importlib.util.find_spec("obstore") is None:
        raise ValueError("a bucket needs stallscope's extra: pip install 'stallscope[buckets]'")


def _open(url: str) -> Callable[[str, bytes], object]:
    """Returns a function that stores content under a name, whole or not at all."""
    parts = urlsplit(url)
    if parts.scheme == "file":
        return lambda name, content: _write(Path(unquote(parts.path)), name, content)
    from obstore.store import from_url

    # An endpoint of one's own, such as MinIO's, is often plain HTTP. Retries are the caller's.
    options: dict[str, Any] = {"client_options": {"allow_http": True, "timeout": timedelta(seconds=30)}}
    store = from_url(url.rstrip("/"), retry_config={"max_retries": 0}, **options)
    return lambda name, content: store.put(name, content, use_multipart=False)


def _write(folder: Path, name: str, content: bytes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".draft-") as scratch, open(Path(scratch, name), "wb") as draft:
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        os.replace(draft.name, folder / name)
