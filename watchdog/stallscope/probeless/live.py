"""The observations of a running vLLM that has no probe. No process is paused."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from stallscope.evidence import py_spy, stacks
from stallscope.evidence.errors import SourceFailed
from stallscope.model.blind_spots import Unseen
from stallscope.model.snapshot import Identity, Process, Stack, Vitals
from stallscope.probeless import process_trees
from stallscope.probeless.observations import Observations, Who
from stallscope.probeless.text import stack_dumps
from stallscope.sources.vitals import VitalsSampler
from stallscope.vllm import config_fields, frames, log_lines, processes

_LOG_BYTES = 1 << 20


def observe(root: psutil.Process, seconds: int, rate: int) -> Observations:
    """A healthy GPU worker is waiting 95 % of the time, so it takes a hundred samples to tell it from a hung one."""
    members, command = process_trees.members(root), process_trees.command(root)
    name = config_fields.deployment_name(command)
    observations = Observations(config=config_fields.fields(command), name=name, sampled_seconds=seconds)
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
    titled = {member: stack_dumps.who_is(member.pid, process_trees.command(member)) for member in members}
    actors = _identify_actors([each for each in titled.items() if process_trees.is_actor(each[0])])
    observations.pids_follow_ranks = not actors
    for member, result in zip(members, results, strict=True):
        if isinstance(result, SourceFailed):
            observations.notes.append(Unseen.EVIDENCE_FAILED.says(f"PID {member.pid}: {result}."))
            observations.has_gaps = True
            continue
        rank = process_trees.environment(member).get("RANK", "")
        who = actors.get(member.pid, titled[member])
        sighting = observations.of(who._replace(rank=int(rank)) if rank.isdecimal() and not who.title else who)
        sighting.samples = [[stacks.without_probe(stack) for stack in threads] for threads in result]
        state, last_work = vitals[str(member.pid)]
        if state == psutil.STATUS_STOPPED and not first[str(member.pid)].is_stopped:
            state = "paused"  # a finding would say that it had been stopped all along
        sighting.vitals = Vitals(state, last_work if last_work > began else 0)
        observations.version = observations.version or _version(member.pid, result[-1][0])
    return observations


def _version(pid: int, stack: Stack) -> str | None:
    site = frames.site_packages(stack)
    with contextlib.suppress(OSError):
        for found in Path(f"/proc/{pid}/root{site}").glob("*.dist-info") if site else ():
            if named := processes.DISTRIBUTION.fullmatch(found.name):
                return named[1]
    return None


def _identify_actors(actors: Sequence[tuple[psutil.Process, Who]]) -> Mapping[int, Who]:
    """Which rank or replica each of Ray's actors is, by PID. Their titles do not say, and their PIDs come in any order.

    A worker's rank is in its own log, and an engine's replica follows from the workers that it drives.
    """
    workers = [actor for actor, who in actors if processes.is_worker(who.title)]
    ranks = {worker.pid: rank for worker in workers if (rank := _logged_rank(worker.pid)) is not None}
    found = {actor.pid: who._replace(rank=ranks.get(actor.pid)) for actor, who in actors}
    driven = {
        actor.pid: [worker.pid for worker in process_trees.connected(workers, [actor]) if worker.pid in ranks]
        for actor, who in actors
        if processes.is_engine(who.title)
    }
    # Replicas in lockstep number their ranks throughout. Independent ones each begin at 0.
    is_numbered_throughout = len(set(ranks.values())) == len(ranks)
    first = {engine: min((ranks[pid] for pid in own), default=math.inf) for engine, own in driven.items()}
    for position, engine in enumerate(sorted(driven, key=lambda engine: (first[engine], engine))):
        own = driven[engine]
        replica = int(first[engine]) // len(own) if own and is_numbered_throughout else position
        found[engine] = Who(title := processes.engine_title(replica), engine)
        if not is_numbered_throughout:
            found.update({pid: Who(processes.worker_title(title, str(ranks[pid])), pid) for pid in own})
    return found


def _logged_rank(pid: int) -> int | None:
    """Ray sends each actor's output to a file. A pipe is left alone, since reading it would take its content away."""
    with contextlib.suppress(OSError):
        if (output := Path(f"/proc/{pid}/fd/1")).is_file():
            with output.open(errors="replace") as file:
                if found := log_lines.OWN_RANK.search(file.read(_LOG_BYTES)):
                    return int(found[1] or found[2])
    return None
