"""The testimony of a running vLLM that has no probe. No process is paused."""

import contextlib
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from stallscope.evidence import py_spy, stacks
from stallscope.evidence.errors import SourceFailed
from stallscope.hindsight.reconstruction import NOW
from stallscope.model.snapshot import Identity, Process, Vitals
from stallscope.model.testimony import Stack, Testimony
from stallscope.sources import process_trees
from stallscope.sources.text import configs, stack_dumps
from stallscope.sources.vitals import VitalsSampler


def observe(root: psutil.Process, seconds: int, rate: int) -> Testimony:
    """A healthy GPU worker waits for 19 parts in 20, so it takes a hundred samples to tell it from a hung one."""
    members, command = process_trees.members(root), process_trees.command(root)
    testimony = Testimony(config=configs.fields(command), name=_name(command), sampled_seconds=seconds)
    sampler, pids = VitalsSampler(lambda _: None), [member.pid for member in members]
    watched = [Process(str(pid), Identity(str(pid)), pid=pid) for pid in pids]
    first = sampler.sample(watched, pids)
    began = time.monotonic()

    def sample(member: psutil.Process) -> list[list[Stack]] | SourceFailed:
        try:
            return py_spy.samples(member.pid, seconds, rate)
        except SourceFailed as error:
            return error

    with ThreadPoolExecutor(max(1, len(members))) as pool:
        results = list(pool.map(sample, members))
    vitals = sampler.sample(watched, pids)
    for member, result in zip(members, results, strict=True):
        if isinstance(result, SourceFailed):
            testimony.notes.append(f"PID {member.pid}: {result}.")
            testimony.has_gaps = True
            continue
        rank = process_trees.environment(member).get("RANK", "")
        who = stack_dumps.who_is(member.pid, process_trees.command(member))
        sighting = testimony.of(who._replace(rank=int(rank)) if rank.isdecimal() and not who.title else who)
        sighting.samples = [[stacks.without_probe(stack) for stack in threads] for threads in result]
        state, last_work = vitals[str(member.pid)]
        if state == psutil.STATUS_STOPPED and not first[str(member.pid)].is_stopped:
            state = "paused"  # a finding would say that it had been stopped all along
        sighting.vitals = Vitals(state, NOW if last_work > began else 0)
        testimony.version = testimony.version or _version(member.pid, result[-1][0])
    return testimony


def _name(command: str) -> str | None:
    """As the probe would derive it."""
    served, port = (re.search(rf"--{flag}[= ](\S+)", command) for flag in ("served-model-name", "port"))
    model = served[1].rpartition("/")[2] if served else configs.model_name(command)
    return model and f"{model}-{port[1] if port else 8000}"


def _version(pid: int, stack: Stack) -> str | None:
    site = next((frame.file.rpartition("/vllm/")[0] for frame in stack if "-packages/vllm/" in frame.file), None)
    with contextlib.suppress(OSError):
        for found in Path(f"/proc/{pid}/root{site}").glob("vllm*-*.dist-info") if site else ():
            if named := re.fullmatch(r"vllm(?:_cpu)?-(.+)\.dist-info", found.name):
                return named[1]
    return None
