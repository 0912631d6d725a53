"""Tells what kind of file this is, and hands it to its reader."""

import io
import json
import re
import tarfile
from collections.abc import Iterator
from typing import IO

from pydantic import TypeAdapter, ValidationError

from stallscope.model.blind_spots import Unseen
from stallscope.model.diagnosis import DIAGNOSIS, Diagnosis, Incident
from stallscope.probeless.observations import Observations
from stallscope.probeless.text import files, json_dumps
from stallscope.probeless.text.files import Progress, UnreadableInput
from stallscope.probeless.text.log import LogReader

MAX_JSON = 32 << 20
MAX_MEMBERS = 256
MAX_ARCHIVE_BYTES = 1 << 30
_JSON = re.compile(
    r'\s*(?:\[\s*\{\s*"(?:pid|thread_id)"|\{\s*"(?:id|schema|version|entries|pg_config|comm_lib_version|nccl\w*)")'
)


def read(source: IO[bytes], name: str, on_read: Progress) -> list[Observations | Diagnosis]:
    stream = files.unpacked(source, on_read)
    try:
        return list(_members(stream, name)) if files.is_archive(stream) else [_one(stream, name)]
    except tarfile.TarError:
        raise UnreadableInput("is a damaged archive. Fetch it again") from None


def _members(stream: io.BufferedReader, name: str) -> Iterator[Observations | Diagnosis]:
    """Nothing is written to disk."""
    total = 0
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for count, member in enumerate(archive, 1):
            total += member.size
            if count > MAX_MEMBERS or total > MAX_ARCHIVE_BYTES:
                limit = f"{MAX_MEMBERS} files or {MAX_ARCHIVE_BYTES >> 30} GB"
                raise UnreadableInput(f"holds more than {limit}. Unpack it, and give the files that matter")
            is_report = member.name.endswith(("/report.txt", "/report.md"))  # a bundle's, which repeat its incident
            content = archive.extractfile(member) if member.isfile() and member.size else None
            if content is not None and not (is_report and re.match(r"\d{8}T", member.name)):
                try:
                    yield _one(files.unpacked(content, lambda _: None), f"{name}:{member.name}")
                except UnreadableInput as error:
                    if member.name.endswith("incident.json"):
                        raise
                    yield Observations(
                        notes=[Unseen.INPUT_LEFT_OUT.says(f"{member.name} in {name} was left out: it {error}.")]
                    )


def _one(stream: io.BufferedReader, name: str) -> Observations | Diagnosis:
    head = stream.peek(200)[:200].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    if not _JSON.match(head.decode(errors="replace")):
        return LogReader(name).read(files.pieces(stream))
    data = stream.read(MAX_JSON + 1)
    if len(data) > MAX_JSON:
        raise UnreadableInput(
            f"is JSON of more than {MAX_JSON >> 20} MB. Dump fewer entries, or leave out their stacks"
        )
    try:
        return _from_json(data.decode(json.detect_encoding(data), errors="replace"), name)
    except ValidationError as error:
        kinds = {each["type"] for each in error.errors(include_input=False, include_url=False)}
        if kinds & {"too_long", "less_than"}:
            raise UnreadableInput("has a shape that no tensor has. Dump it again") from None
        if "json_invalid" in kinds and data.count(b"\n{") > 0:  # a log in JSON lines
            return LogReader(name).read(files.pieces(files.unpacked(io.BytesIO(data), lambda _: None)))
        first = error.errors(include_input=False)[0]
        fault = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()[:200]
        raise UnreadableInput(
            f"is JSON that is cut short, edited, or from a newer stallscope ({fault}). Save it again, or upgrade"
        ) from None


def _from_json(text: str, name: str) -> Observations | Diagnosis:
    opening = re.match(r'\s*(?:\[|\{\s*"(\w+))', text)
    match opening and opening[1]:
        case None:
            return json_dumps.py_spy(text, name)
        case "id":
            return TypeAdapter(Incident).validate_json(text).with_events
        case "schema":
            return DIAGNOSIS.validate_json(text)
        case _:
            return json_dumps.flight_recorder(text, name)
