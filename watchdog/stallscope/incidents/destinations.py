"""Where bundles are copied to: a folder, or a bucket through obstore."""

import importlib.util
import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

Put = Callable[[str, bytes], object]
"""Stores content under a name, whole or not at all."""

_TIMEOUT = timedelta(seconds=30)


def check(url: str) -> None:
    parts = urlsplit(url)
    if parts.scheme == "file" and (parts.netloc not in ("", "localhost") or not parts.path.startswith("/")):
        raise ValueError("a folder needs three slashes, as in file:///mnt/incidents")
    if parts.scheme != "file" and (parts.scheme not in ("s3", "gs") or not parts.hostname):
        raise ValueError("give file:///FOLDER, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX")
    if parts.scheme != "file" and importlib.util.find_spec("obstore") is None:
        raise ValueError("a bucket needs stallscope's extra: pip install 'stallscope[buckets]'")


def open_at(url: str) -> Put:
    parts = urlsplit(url)
    if parts.scheme == "file":
        return lambda name, content: _write(Path(unquote(parts.path)), name, content)
    from obstore.store import from_url

    # An endpoint of one's own, such as MinIO's, is often plain HTTP. Retries are the caller's.
    options: dict[str, Any] = {"client_options": {"allow_http": True, "timeout": _TIMEOUT}}
    store = from_url(url.rstrip("/"), retry_config={"max_retries": 0}, **options)
    return lambda name, content: store.put(name, content, use_multipart=False)


def _write(folder: Path, name: str, content: bytes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".draft-") as scratch, open(Path(scratch, name), "wb") as draft:
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        os.replace(draft.name, folder / name)
