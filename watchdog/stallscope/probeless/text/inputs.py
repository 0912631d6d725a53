"""Tells what kind of file this is, and reads it: an archive, a JSON document or a log."""

import itertools
import json
import math
import re
import tarfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import IO, Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from stallscope.evidence.py_spy import THREADS, DumpedFrame, stack_of
from stallscope.model.blind_spots import Unseen
from stallscope.model.diagnosis import DIAGNOSIS, INCIDENT, Diagnosis, Quote
from stallscope.probeless.observations import MAX_PROCESSES, Observations, ProcessId
from stallscope.probeless.text import endings, files, wrappers
from stallscope.probeless.text.files import MAX_JSON, UnreadableInput
from stallscope.probeless.text.timeline import LogFile, pick_lines
from stallscope.vllm.frames import is_vllm

MAX_MEMBERS = 256
MAX_ARCHIVE_BYTES = 1 << 30
_MAX_DIMENSIONS = 64
_OPENS_JSON = re.compile(r'\s*(?:\[\s*)?\{\s*"|\s*(?:\[\s*)+"')
_JSON_LINES = re.compile(r"\A\s*\{.*\}\s*\n\s*\S|\n\}\s*\{")
_CONTROL_CHARACTER = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")

Content = LogFile | Observations | Diagnosis


class _NotText(UnreadableInput):
    """An empty or binary file. Leaving one out of an archive loses no line of a log."""


class _Entry(BaseModel):
    process_group: tuple[str, str]
    collective_seq_id: Annotated[int, Field(ge=0)]
    profiling_name: str
    input_sizes: list[Annotated[list[Annotated[int, Field(ge=0, lt=1 << 63)]], Field(max_length=_MAX_DIMENSIONS)]] = []
    input_dtypes: list[str] = []
    is_p2p: bool = False
    state: str = ""
    retired: bool = False
    frames: list[DumpedFrame] = []


class _Trace(BaseModel):
    entries: list[_Entry] = []


def read(source: IO[bytes], name: str, on_read: files.Progress) -> list[Content]:
    rest = files.unpacked(source, on_read)
    head = next(rest, b"")
    if re.match(rb"\x80[\x02-\x05]", head):
        raise UnreadableInput("is a pickle, and loading one can run code. Dump the Flight Recorder as JSON instead")
    if head.startswith(b"PK\x03\x04"):
        raise UnreadableInput("is packed with zip. Unpack it, and give the files in it")
    chunks = itertools.chain([head], rest)
    try:
        return list(_read_archive(chunks, name)) if head[257:262] == b"ustar" else [_read_text(chunks, name)]
    except tarfile.TarError:
        raise UnreadableInput("is a damaged archive. Fetch it again") from None


def _read_archive(chunks: Iterator[bytes], name: str) -> Iterator[Content]:
    """Nothing is written to disk."""
    total = 0
    stream: Any = SimpleNamespace(read=lambda _: next(chunks, b""))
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
                    yield _read_text(files.unpacked(content), f"{name}:{member.name}")
                except UnreadableInput as error:
                    if member.name.endswith("incident.json"):
                        raise
                    note = Unseen.INPUT_LEFT_OUT.says(f"{member.name} in {name} was left out: it {error}.")
                    yield Observations(notes=[note], is_partly_read=not isinstance(error, _NotText))


def _read_text(chunks: Iterator[bytes], name: str) -> Content:
    pieces = files.pieces(chunks)
    head = ["".join(itertools.islice(itertools.dropwhile(str.isspace, pieces), 2))]
    if not head[0]:
        raise _NotText("is empty. vLLM logs to both streams, so save it with `2>&1`")
    if len(_CONTROL_CHARACTER.findall(start := head[0][:16384])) > len(start) / 20 + 2:
        raise _NotText("is binary. Give a log, a stack dump or an incident bundle")
    if _OPENS_JSON.match(start) and not _JSON_LINES.search(head[0]):
        head += itertools.islice(pieces, MAX_JSON // files.PIECE_SIZE)
        if next(pieces, None):
            raise UnreadableInput(f"is JSON of more than {MAX_JSON >> 20} MB. Dump or export fewer entries")
        return _read_json("".join(head), name)
    return pick_lines(name, itertools.chain(head, pieces))


def _read_json(text: str, name: str) -> Content:
    """The document's keys tell its kind, in whatever order they stand."""
    try:
        match document := json.loads(text):
            case [{"frames": _}, *_]:
                return _py_spy_dump(document, name)
            case {"id": _, "diagnosis": _}:
                return INCIDENT.validate_python(document).with_events
            case {"schema": _}:
                return DIAGNOSIS.validate_python(document)
            case {"entries": _} | {"pg_config": _}:
                return _flight_recorder_dump(document, name)
        return pick_lines(name, ["".join(f"{record}\n" for record in wrappers.records_in(document))])
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        if {fault["type"] for fault in error.errors(include_input=False)} & {"too_long", "less_than"}:
            raise UnreadableInput("has a shape that no tensor has. Dump it again") from None
        fault = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()[:200]
    except (ValueError, RecursionError) as error:
        if text.startswith("{") and "\n{" in text:  # JSON lines, of which the first is damaged
            return pick_lines(name, [text])
        fault = str(error)
    raise UnreadableInput(
        f"is JSON that is cut short, edited, or from a newer stallscope ({fault}). Save it again, or upgrade"
    )


def _py_spy_dump(document: Any, name: str) -> Observations:
    observations, threads = Observations(), THREADS.validate_python(document)
    threads.reverse()
    in_order = sorted(threads, key=lambda thread: (thread.pid or 0, not thread.is_main))
    if len({thread.pid for thread in threads}) > MAX_PROCESSES:
        raise UnreadableInput(f"has more than {MAX_PROCESSES} processes. Give the dumps of one deployment")
    for pid, group in itertools.groupby(in_order, lambda thread: thread.pid):
        own = list(group)
        record = observations.record(ProcessId(pid=pid))
        record.samples.append([stack_of(thread.frames) for thread in own])
        inner = filter(is_vllm, stack_of(own[0].frames))
        record.quotes = [Quote(name, 1, f"{frame.function} ({frame.file}:{frame.line})") for frame in inner][:1]
    return observations


def _flight_recorder_dump(document: Any, name: str) -> Observations:
    entries = _Trace.model_validate(document).entries
    rank = re.search(r"(\d{1,6})(?:\.json|\.txt)?(?:\.gz)?$", name)
    if rank is None:
        raise UnreadableInput(
            "is a Flight Recorder dump, which does not say its rank. Rename it to end in the rank, as in trace_3.json"
        )
    observations = Observations()
    record = observations.record(ProcessId(rank=int(rank[1])))
    for entry in entries:
        if not entry.is_p2p:
            size, dtype = sum(map(math.prod, entry.input_sizes)), next(iter(entry.input_dtypes), None)
            issued = endings.issued(entry.collective_seq_id, entry.profiling_name, size, dtype)._replace(
                is_pending=entry.state != "completed" and not entry.retired,
                site=stack_of(entry.frames),
            )
            record.operations.setdefault(entry.process_group[0], {})[issued.number] = issued
            last = f"its last collective is {entry.profiling_name} {issued.number} of group {entry.process_group[0]}"
            record.quotes = [Quote(name, 1, f"{last}, {'pending' if issued.is_pending else 'finished'}")]
    return observations
