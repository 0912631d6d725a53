"""Finds the stored incidents in a folder, a bundle, a bucket or a sidecar, and reads each."""

import functools
import io
import os
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

import httpx
from pydantic import TypeAdapter, ValidationError

from stallscope.client import Client
from stallscope.incidents import archive
from stallscope.model.diagnosis import DeploymentReport, Gpu, IncidentSummary, StackGroup
from stallscope.model.errors import InputError, StallscopeError
from stallscope.model.finding import Finding

if TYPE_CHECKING:
    from obstore import ObjectMeta

MAX_INCIDENT_BYTES = 64 << 20
_INCIDENT_FILE = "incident.json"
_BUNDLE_SUFFIXES = (".tar.gz", ".tgz", ".tar")
_SIDECAR = re.compile(r"https?://.*|[^/]+:\d+/?")
_LOCAL_THREADS, _SIDECAR_THREADS, _BUCKET_THREADS = 2, 4, 16

Kept = TypeVar("Kept")


@dataclass(frozen=True)
class _Process:
    name: str
    host: str
    node: str | None = None
    peer: str | None = None
    gpu_uuid: str | None = None
    gpu: Gpu | None = None
    stack_source: str | None = None
    os: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class _Diagnosis:
    findings: tuple[Finding, ...] = ()
    processes: tuple[_Process, ...] = ()
    deployments: tuple[DeploymentReport, ...] = ()
    stack_groups: tuple[StackGroup, ...] = ()


@dataclass(frozen=True, kw_only=True)
class StoredIncident(IncidentSummary):
    """The fields of an incident that a history needs. Building every rank's stack would take most of its time."""

    diagnosis: _Diagnosis


_INCIDENT = TypeAdapter(StoredIncident)


class Skipped(NamedTuple):
    """A file that could not be read, and why."""

    name: str
    reason: str


class _File(NamedTuple):
    name: str
    open: Callable[[], IO[bytes]]


def read(source: str, token: str | None, keep: Callable[[StoredIncident], Kept]) -> list[Kept | Skipped]:
    """What `keep` makes of each incident. Only a few whole incidents are in memory at a time.

    It raises a StallscopeError if the source as a whole cannot be read.
    """

    def read_one(file: _File) -> Kept | Skipped:
        try:
            return keep(_incident(file))
        except StallscopeError as error:
            return Skipped(file.name, str(error))

    files, threads = _files(source, token)
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(read_one, files))


def _files(source: str, token: str | None) -> tuple[Iterator[_File], int]:
    """The source's files, and how many of them to read at a time."""
    if os.path.exists(source):
        return _on_disk(Path(source)), _LOCAL_THREADS
    if _SIDECAR.fullmatch(source):
        return _of_sidecar(source, Client(source, token)), _SIDECAR_THREADS
    if "://" not in source:
        raise InputError(
            f"{source!r} does not exist. Give a state folder, a bundle or a folder of them, "
            "a bucket such as s3://BUCKET/PREFIX, or a sidecar such as http://HOST:9828."
        )
    try:
        archive.check_url(source)
    except ValueError as error:
        raise InputError(f"cannot read {source!r}: {error}.") from None
    if source.startswith("file:"):
        return _files(unquote(urlsplit(source).path), token)
    return _in_bucket(source), _BUCKET_THREADS


def _on_disk(path: Path) -> Iterator[_File]:
    def file(found: Path) -> _File:
        return _File(str(found), lambda: found.open("rb"))

    if not path.is_dir():
        yield file(path)
        return
    errors: list[OSError] = []
    for folder, subfolders, names in os.walk(path, onerror=errors.append):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".draft-"))
        yield from (file(Path(folder, name)) for name in sorted(names) if _is_stored(name))
    # Opening a folder that could not be listed fails too, and so leaves a note.
    yield from (file(Path(error.filename)) for error in errors)


def _is_stored(name: str) -> bool:
    return name.rpartition("/")[2] == _INCIDENT_FILE or name.endswith(_BUNDLE_SUFFIXES)


def _of_sidecar(address: str, client: Client) -> Iterator[_File]:
    def download(incident_id: str) -> IO[bytes]:
        return io.BytesIO(client.bundle(incident_id))

    for listed in client.incidents():
        yield _File(f"incident {listed.id} of {address}", functools.partial(download, listed.id))


def _in_bucket(url: str) -> Iterator[_File]:
    from obstore.exceptions import BaseError

    def reason(error: Exception) -> str:
        return str(error).partition("\n")[0][:300]

    def download(entry: "ObjectMeta") -> IO[bytes]:
        _check_size(entry["size"])
        try:
            return io.BytesIO(bucket.get(entry["path"]).bytes())
        except BaseError as error:
            raise InputError(f"it cannot be downloaded ({reason(error)})") from None

    try:
        bucket = archive.open_bucket(url, retries=2)
        entries = [entry for page in bucket.list() for entry in page if _is_stored(entry["path"])]
    except (BaseError, OSError, httpx.HTTPError) as error:
        raise InputError(f"cannot list {url!r} ({reason(error)}). Check its name and your credentials.") from None
    yield from (_File(f"{url.rstrip('/')}/{entry['path']}", functools.partial(download, entry)) for entry in entries)


def _incident(file: _File) -> StoredIncident:
    try:
        with file.open() as stream:
            content = stream.read(MAX_INCIDENT_BYTES + 1) if file.name.endswith(".json") else _unpacked(stream)
        _check_size(len(content))
        incident = _INCIDENT.validate_json(content)
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        problem = getattr(error, "strerror", None)
        raise InputError(f"it cannot be read ({problem})" if problem else "it is damaged, or is not a bundle") from None
    except ValidationError:
        raise InputError("it is damaged, or is from a newer stallscope") from None
    if not incident.diagnosis.findings:
        raise InputError("it has no finding")
    return incident


def _unpacked(stream: IO[bytes]) -> bytes:
    content = None
    with tarfile.open(fileobj=stream) as bundle:
        for member in bundle:
            _check_size(member.offset_data + member.size)
            if member.isfile() and member.name.rpartition("/")[2] == _INCIDENT_FILE:
                if content is not None:
                    raise InputError("it holds several incidents; unpack it, and give the folder")
                content = bundle.fileobj.read(member.size)
        bundle.fileobj.read(tarfile.RECORDSIZE * 2)  # gzip verifies its checksum only at the end
    if content is None:
        raise InputError(f"it holds no {_INCIDENT_FILE}")
    return content


def _check_size(size: int) -> None:
    if size > MAX_INCIDENT_BYTES:
        raise InputError(f"it holds more than {MAX_INCIDENT_BYTES >> 20} MB, which is too large for an incident")
