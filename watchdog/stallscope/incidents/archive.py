"""Keeps a copy of each incident's bundle elsewhere, since the state folder may die with its pod."""

import contextlib
import functools
import hashlib
import importlib.util
import logging
import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from stallscope.incidents.outlet import BackOff, Outlet
from stallscope.incidents.store import IncidentStore
from stallscope.model.diagnosis import INCIDENT, Incident, IncidentSummary

if TYPE_CHECKING:
    from obstore.store import ObjectStore

log = logging.getLogger("stallscope")

_NOTE = "copied"
_S3 = "https://s3.amazonaws.com"
_TIMEOUT_SECONDS = 30


class BundleArchive(Outlet):
    name = "bundles"

    def __init__(
        self, store: IncidentStore, url_for: Callable[[str], str | None], reports: Callable[[Incident], dict[str, str]]
    ) -> None:
        """`reports` gives the texts that go into a bundle, by file name."""
        super().__init__(store, url_for)
        self._reports = reports
        self._open = functools.cache(_open)
        self._copied: dict[str, IncidentSummary] = {}
        """The store makes a new summary at each change, so this tells which version was copied."""

    def lacks(self, incident_id: str) -> bool:
        """Whether the incident's latest version has yet to be copied."""
        return any(summary.id == incident_id for summary, _ in self._changed())

    def _changed(self) -> list[tuple[IncidentSummary, str]]:
        changed = (summary for summary in self._store.summaries() if self._copied.get(summary.id) is not summary)
        return [(summary, url) for summary in changed if (url := self._url_for(summary.deployment))]

    def _deliver(self) -> None:
        """The newest incident goes first."""
        while due := [pair for pair in self._changed() if self.back_offs.setdefault(pair[1], BackOff()).is_over]:
            summary, url = due[0]
            try:
                self._copy(summary, url)
            except Exception as error:
                if not self.back_offs[url].is_failing:
                    reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
                    advice = "Check STALLSCOPE_BUNDLE_URL and its credentials"
                    log.error("Cannot copy a bundle (%s). %s. The copy will be tried again.", reason, advice)
                self.back_offs[url].note(has_failed=True)
        kept = {summary.id for summary in self._store.summaries()}
        self._copied = {incident_id: summary for incident_id, summary in self._copied.items() if incident_id in kept}

    def _copy(self, summary: IncidentSummary, url: str) -> None:
        if incident := self._store.get(summary.id):
            version = hashlib.sha256(url.encode() + INCIDENT.dump_json(incident)).hexdigest()
            is_there = self._store.note(incident.id, _NOTE) == version
            if not is_there and (bundle := self._store.bundle(incident.id, self._reports(incident))):
                self._open(url)(f"stallscope-{incident.id}.tar.gz", bundle)
                self._store.set_note(incident.id, _NOTE, version)
                self.back_offs[url].note(has_failed=False)
        self._copied[summary.id] = summary


def check_url(url: str) -> None:
    parts = urlsplit(url)
    if parts.scheme == "file" and (parts.netloc not in ("", "localhost") or not parts.path.startswith("/")):
        raise ValueError("a folder needs three slashes, as in file:///mnt/incidents")
    if parts.scheme != "file" and (parts.scheme not in ("s3", "gs") or not parts.hostname):
        raise ValueError("give file:///FOLDER, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX")
    if parts.scheme != "file" and importlib.util.find_spec("obstore") is None:
        raise ValueError("a bucket needs an extra package. Install it with: pip install 'stallscope[buckets]'")


def _open(url: str) -> Callable[[str, bytes], object]:
    """Returns a function that stores content under a name, whole or not at all."""
    parts = urlsplit(url)
    if parts.scheme == "file":
        return lambda name, content: _write(Path(unquote(parts.path)), name, content)
    bucket = open_bucket(url, retries=0)  # the caller tries again
    return lambda name, content: bucket.put(name, content, use_multipart=False)


def open_bucket(url: str, retries: int) -> "ObjectStore":
    from obstore.store import from_url

    # An endpoint of one's own, such as MinIO's, is often plain HTTP.
    options: dict[str, Any] = {"client_options": {"allow_http": True, "timeout": timedelta(seconds=_TIMEOUT_SECONDS)}}
    if (parts := urlsplit(url)).scheme == "s3" and (region := _region_of(parts.netloc)):
        options["region"] = region
    return from_url(url.rstrip("/"), retry_config={"max_retries": retries}, **options)


def _region_of(bucket: str) -> str | None:
    """Asks S3, unless the user has named a region or an endpoint. obstore would just assume us-east-1."""
    if any(
        name.startswith(("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT")) and os.environ[name]
        for name in os.environ
    ):
        return None
    import httpx

    headers = httpx.head(f"{_S3}/{bucket}", timeout=_TIMEOUT_SECONDS).headers
    return dict(headers).get("x-amz-bucket-region")


def _write(folder: Path, name: str, content: bytes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".draft-") as scratch, open(Path(scratch, name), "wb") as draft:
        with contextlib.suppress(OSError):  # a mounted bucket has no modes
            os.fchmod(draft.fileno(), 0o600)
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        os.replace(draft.name, folder / name)
