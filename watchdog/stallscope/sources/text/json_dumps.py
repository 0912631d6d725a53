"""Whole files of JSON: py-spy's dumps and the Flight Recorder's."""

import math
import re
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter

from stallscope.model.diagnosis import Quote
from stallscope.model.snapshot import Frame
from stallscope.model.testimony import Testimony, Who
from stallscope.sources.text import endings
from stallscope.sources.text.files import UnreadableInput


class _Frame(BaseModel):
    name: str
    filename: str
    line: int

    @property
    def frame(self) -> Frame:
        return Frame(self.name, self.filename, self.line)


class _Thread(BaseModel):
    pid: int
    thread_name: str | None = None
    frames: list[_Frame]


class _Entry(BaseModel):
    process_group: tuple[str, str]
    collective_seq_id: Annotated[int, Field(ge=0)]
    profiling_name: str
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    is_p2p: bool = False
    state: str = ""
    retired: bool = False
    frames: list[_Frame] = []


class _Trace(BaseModel):
    entries: list[_Entry] = []


def py_spy(text: str, name: str) -> Testimony:
    testimony, threads = Testimony(), TypeAdapter(list[_Thread]).validate_json(text)
    for pid in {thread.pid for thread in threads}:
        own = sorted(
            (each for each in reversed(threads) if each.pid == pid), key=lambda t: t.thread_name != "MainThread"
        )
        sighting = testimony.of(Who(pid=pid))
        sighting.samples.append([tuple(each.frame for each in thread.frames) for thread in own])
        inner = (each for each in own[0].frames if "vllm/" in each.filename)
        sighting.quotes = [Quote(name, 1, f"{each.name} ({each.filename}:{each.line})") for each in inner][:1]
    return testimony


def flight_recorder(text: str, name: str) -> Testimony:
    entries = _Trace.model_validate_json(text).entries
    rank = re.search(r"(\d{1,6})(?:\.json|\.txt)?(?:\.gz)?$", name)
    if rank is None:
        raise UnreadableInput(
            "is a Flight Recorder dump, which does not hold its rank. End its name in the rank: trace_3.json"
        )
    testimony = Testimony()
    sighting = testimony.of(Who(rank=int(rank[1])))
    for entry in entries:
        if not entry.is_p2p:
            size, dtype = sum(map(math.prod, entry.input_sizes)), next(iter(entry.input_dtypes), None)
            issued = endings.issued(entry.collective_seq_id, entry.profiling_name, size, dtype)._replace(
                is_pending=entry.state != "completed" and not entry.retired,
                site=tuple(each.frame for each in entry.frames),
            )
            sighting.operations.setdefault(entry.process_group[0], {})[issued.number] = issued
            last = f"its last collective is {entry.profiling_name} {issued.number} of group {entry.process_group[0]}"
            sighting.quotes = [Quote(name, 1, f"{last}, {'pending' if issued.is_pending else 'finished'}")]
    return testimony
