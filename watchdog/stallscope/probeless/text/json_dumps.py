"""Whole files of JSON: py-spy's dumps and the Flight Recorder's."""

import itertools
import math
import re
from typing import Annotated

from pydantic import BaseModel, Field

from stallscope.evidence.py_spy_dump import THREADS, DumpedFrame, stack_of
from stallscope.model.diagnosis import Quote
from stallscope.probeless.observations import MAX_PROCESSES, Observations, Who
from stallscope.probeless.text import endings
from stallscope.probeless.text.files import UnreadableInput
from stallscope.vllm.frames import is_vllm

_MAX_DIMENSIONS = 64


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


def py_spy(text: str, name: str) -> Observations:
    observations, threads = Observations(), THREADS.validate_json(text)
    threads.reverse()
    in_order = sorted(threads, key=lambda each: (each.pid or 0, not each.is_main))
    if len({thread.pid for thread in threads}) > MAX_PROCESSES:
        raise UnreadableInput(f"has more than {MAX_PROCESSES} processes. Give the dumps of one deployment")
    for pid, group in itertools.groupby(in_order, lambda each: each.pid):
        own = list(group)
        sighting = observations.of(Who(pid=pid))
        sighting.samples.append([stack_of(thread.frames) for thread in own])
        inner = filter(is_vllm, stack_of(own[0].frames))
        sighting.quotes = [Quote(name, 1, f"{each.function} ({each.file}:{each.line})") for each in inner][:1]
    return observations


def flight_recorder(text: str, name: str) -> Observations:
    entries = _Trace.model_validate_json(text).entries
    rank = re.search(r"(\d{1,6})(?:\.json|\.txt)?(?:\.gz)?$", name)
    if rank is None:
        raise UnreadableInput(
            "is a Flight Recorder dump, which does not hold its rank. End its name in the rank: trace_3.json"
        )
    observations = Observations()
    sighting = observations.of(Who(rank=int(rank[1])))
    for entry in entries:
        if not entry.is_p2p:
            size, dtype = sum(map(math.prod, entry.input_sizes)), next(iter(entry.input_dtypes), None)
            issued = endings.issued(entry.collective_seq_id, entry.profiling_name, size, dtype)._replace(
                is_pending=entry.state != "completed" and not entry.retired,
                site=stack_of(entry.frames),
            )
            sighting.operations.setdefault(entry.process_group[0], {})[issued.number] = issued
            last = f"its last collective is {entry.profiling_name} {issued.number} of group {entry.process_group[0]}"
            sighting.quotes = [Quote(name, 1, f"{last}, {'pending' if issued.is_pending else 'finished'}")]
    return observations
