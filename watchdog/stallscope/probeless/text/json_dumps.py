"""Whole files of JSON: py-spy's dumps and the Flight Recorder's."""

import math
import re
from typing import Annotated

from pydantic import BaseModel, Field

from stallscope.evidence.py_spy_dump import THREADS, DumpedFrame, stack_of
from stallscope.model.diagnosis import Quote
from stallscope.probeless.observations import Observations, Who
from stallscope.probeless.text import endings
from stallscope.probeless.text.files import UnreadableInput
from stallscope.vllm.frames import is_vllm


class _Entry(BaseModel):
    process_group: tuple[str, str]
    collective_seq_id: Annotated[int, Field(ge=0)]
    profiling_name: str
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    is_p2p: bool = False
    state: str = ""
    retired: bool = False
    frames: list[DumpedFrame] = []


class _Trace(BaseModel):
    entries: list[_Entry] = []


def py_spy(text: str, name: str) -> Observations:
    observations, threads = Observations(), THREADS.validate_json(text)
    for pid in {thread.pid for thread in threads}:
        own = sorted((each for each in reversed(threads) if each.pid == pid), key=lambda each: not each.is_main)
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
