"""`diagnose --pid` and `serve --attach`: a running vLLM that has no probe, judged by samples of its stacks."""

import contextlib
import math
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from stallscope.evidence import py_spy, stacks
from stallscope.evidence.errors import SourceFailed
from stallscope.model.blind_spots import Unseen
from stallscope.model.diagnosis import Diagnosis
from stallscope.model.errors import InputError
from stallscope.model.snapshot import Identity, Process, Stack, Vitals
from stallscope.probeless import process_trees
from stallscope.probeless.assess import Explainer
from stallscope.probeless.observations import Observations, ProcessId
from stallscope.probeless.text import stack_dumps
from stallscope.rules import Assessment, Limits
from stallscope.sources.vitals import VitalsSampler
from stallscope.vllm import config_fields, frames, log_lines, processes

ATTACH_PAUSE_SECONDS = 5.0
_SAMPLE_SECONDS = 5
_RATE, _GENTLE_RATE = 40, 20
_YOUNG_SECONDS = 30
_LOG_BYTES = 1 << 20


def of_process(pid: int, limits: Limits) -> Diagnosis:
    try:
        root = process_trees.root_of(psutil.Process(pid))
    except (psutil.Error, ValueError, OverflowError):
        advice = "Run this where `ps` shows vLLM, such as in its container."
        raise InputError(f"there is no process {pid}. {advice}") from None
    limits = _for_sampling(limits)
    observations = observe(root, round(limits.stall_seconds), _RATE)
    main_threads = (sample[0] for record in observations.records.values() for sample in record.samples)
    if not observations.has_gaps and not any(frames.is_vllm(frame) for stack in main_threads for frame in stack):
        raise InputError(f"process {pid} is not part of a running vLLM. Find one with `{processes.HOW_TO_FIND}`.")
    return Explainer(observations, limits).explain().diagnosis


def _for_sampling(limits: Limits) -> Limits:
    """A stall is judged over one round of samples."""
    return replace(limits, stall_seconds=max(1, min(_SAMPLE_SECONDS, round(limits.stall_seconds))))


class _Suspected(NamedTuple):
    places: object
    since: float


class Attacher:
    """Samples each vLLM in our PID namespace that has no probe, one after another, with a pause between rounds."""

    def __init__(self, limits: Limits) -> None:
        self.assessments: list[Assessment] = []
        self._limits = _for_sampling(limits)
        self._suspected: dict[str, _Suspected] = {}

    def sample(self, probed: Collection[int]) -> None:
        found, suspected = list[Assessment](), dict[str, _Suspected]()
        for root in process_trees.roots():
            members = process_trees.members(root)
            # One that has only just started may yet load its probe.
            is_young = len(members) < 2 and time.time() - root.create_time() < _YOUNG_SECONDS
            if is_young or any(member.pid in probed for member in members):
                continue
            run = f"{int(root.create_time() * 1000):013d}-{root.pid}-"
            began, earlier = time.monotonic(), self._suspected.get(run)
            explainer = Explainer(observe(root, round(self._limits.stall_seconds), _GENTLE_RATE), self._limits)
            places = [(process.name, process.place) for process in explainer.topology.processes]
            since = earlier.since if earlier and earlier.places == places else began
            assessment, doubt, *_ = explainer.explain(
                run, unchanged_seconds=time.monotonic() - since, needs_second_round=earlier is None
            )
            if assessment.findings or doubt is Unseen.UNCONFIRMED:
                suspected[run] = _Suspected(places, since)
            context = assessment.context
            if any(other.context.now.name == context.now.name for other in found):
                context = replace(context, now=replace(context.now, name=f"{context.now.name}-{len(found) + 1}"))
            found.append(replace(assessment, context=context))
        self.assessments, self._suspected = found, suspected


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
    titled = {member: stack_dumps.identify(member.pid, process_trees.command(member)) for member in members}
    actors = _identify_actors([each for each in titled.items() if process_trees.is_actor(each[0])])
    observations.pids_follow_ranks = not actors
    for member, result in zip(members, results, strict=True):
        if isinstance(result, SourceFailed):
            observations.notes.append(Unseen.EVIDENCE_FAILED.says(f"PID {member.pid}: {result}."))
            observations.has_gaps = True
            continue
        rank = process_trees.environment(member).get("RANK", "")
        process_id = actors.get(member.pid, titled[member])
        record = observations.record(
            process_id._replace(rank=int(rank)) if rank.isdecimal() and not process_id.title else process_id
        )
        record.samples = [[stacks.without_probe(stack) for stack in threads] for threads in result]
        state, last_work, *_ = vitals[str(member.pid)]
        if state == psutil.STATUS_STOPPED and not first[str(member.pid)].is_stopped:
            state = "paused"  # a finding would say that it had been stopped all along
        record.vitals = Vitals(state, last_work if last_work > began else 0)
        observations.version = observations.version or _version(member.pid, result[-1][0])
    return observations


def _version(pid: int, stack: Stack) -> str | None:
    site = frames.site_packages(stack)
    with contextlib.suppress(OSError):
        for found in Path(f"/proc/{pid}/root{site}").glob("*.dist-info") if site else ():
            if named := processes.DISTRIBUTION.fullmatch(found.name):
                return named[1]
    return None


def _identify_actors(actors: Sequence[tuple[psutil.Process, ProcessId]]) -> Mapping[int, ProcessId]:
    """Which rank or replica each of Ray's actors is, by PID. Their titles do not say, and their PIDs come in any order.

    A worker's rank is in its own log, and an engine's replica follows from the workers that it drives.
    """
    workers = [actor for actor, process_id in actors if processes.is_worker(process_id.title)]
    ranks = {worker.pid: rank for worker in workers if (rank := _logged_rank(worker.pid)) is not None}
    found = {actor.pid: process_id._replace(rank=ranks.get(actor.pid)) for actor, process_id in actors}
    driven = {
        actor.pid: [worker.pid for worker in process_trees.connected(workers, [actor]) if worker.pid in ranks]
        for actor, process_id in actors
        if processes.is_engine(process_id.title)
    }
    # Replicas in lockstep number their ranks throughout. Independent ones each begin at 0.
    is_numbered_throughout = len(set(ranks.values())) == len(ranks)
    first = {engine: min((ranks[pid] for pid in own), default=math.inf) for engine, own in driven.items()}
    for position, engine in enumerate(sorted(driven, key=lambda engine: (first[engine], engine))):
        own = driven[engine]
        replica = int(first[engine]) // len(own) if own and is_numbered_throughout else position
        found[engine] = ProcessId(title := processes.engine_title(replica), engine)
        if not is_numbered_throughout:
            found.update({pid: ProcessId(processes.worker_title(title, str(ranks[pid])), pid) for pid in own})
    return found


def _logged_rank(pid: int) -> int | None:
    """Ray sends each actor's output to a file. A pipe is left alone, since reading it would take its content away."""
    with contextlib.suppress(OSError):
        if (output := Path(f"/proc/{pid}/fd/1")).is_file():
            with output.open(errors="replace") as file:
                if found := log_lines.OWN_RANK.search(file.read(_LOG_BYTES)):
                    return int(found[1] or found[2])
    return None
