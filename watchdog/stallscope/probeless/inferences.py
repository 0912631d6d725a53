"""What follows from the observations, though no line says it: silent ranks, first failures, waits and backlogs."""

from stallscope.model.blind_spots import Unseen
from stallscope.model.snapshot import UNTIMED, Backlog
from stallscope.probeless.observations import DAY, MAX_PROCESSES, Ending, Observations, Scrape, Throughput
from stallscope.probeless.topology import ObservedProcess, Topology
from stallscope.vllm import frames
from stallscope.vllm.frames import Place

_LEAST_SAMPLES = 50
_STARVED_SECONDS = 60


def add_silent_ranks(topology: Topology, observations: Observations) -> None:
    """Every rank that waits prints NCCL's timeout or gloo's error, so in a whole log the others are suspects."""
    endings = [ending for process in topology.processes if process.is_worker and (ending := process.record.ending)]
    known = {process.rank for process in topology.processes if process.is_worker}
    is_whole = observations.has_start and not observations.has_gaps and None not in known and "tp" in topology.config
    world = min(topology.replica_size * topology.size("dp"), MAX_PROCESSES)
    if is_whole and any(ending.error == "watchdog" for ending in endings):
        missing = (rank for rank in range(world) if rank not in known)
        topology.processes += (
            ObservedProcess(f"rank{rank}", ("worker",), rank, rank // topology.replica_size) for rank in missing
        )
    elif not is_whole and any(ending.error == "watchdog" for ending in endings):
        topology.processes = [
            a for a in topology.processes if a.place.doing != "unknown" or a.record.ending or a.record.operations
        ]
        text = "The log may lack lines, so a rank's silence in it proves nothing."
        topology.notes.append(Unseen.LOG_INCOMPLETE.says(text))
    engines = {process.replica for process in topology.processes if process.is_engine}
    for replica, throughput in observations.throughput.items():
        if not engines or (replica not in engines and throughput.is_starved):
            topology.processes.append(ObservedProcess(f"engine{replica}", ("engine",), None, replica))


def own_failures(topology: Topology, observations: Observations) -> dict[str, Ending]:
    """Exceptions and deaths, unless they came of a timeout or of a hang that the stacks show."""
    endings = {process.name: ending for process in topology.processes if (ending := process.record.ending)}
    causes = [ending.at for ending in endings.values() if ending.kind in ("timed_out", "sizes_differ")]
    if any(ending.kind == "sizes_differ" for ending in endings.values()):  # gloo then aborts that process
        causes += (ending.at for ending in endings.values() if ending.kind == "died")
    if any(ending.kind == "lost_peer" for ending in endings.values()):
        causes += (ending.at for ending in endings.values() if ending.error == "abort")
    if observations.is_initialised and any(process.record.samples for process in topology.processes):
        causes += (notice.at for process in topology.processes for notice in process.record.notices[:1])
    own = {
        name: ending
        for name, ending in endings.items()
        if ending.kind in ("raised", "died") and all(ending.at < at for at in causes)
    }
    if own:
        first = min(own.values(), key=lambda ending: ending.at)
        own = {name: e for name, e in own.items() if e.kind == first.kind and e.at.seconds - first.at.seconds <= 1}
        own = {name: ending for name, ending in own.items() if name.startswith("rank")} or own
        for process in topology.processes:
            process.place = Place("unknown", is_starting=process.place.is_starting)  # whatever came later is a result
            process.record.operations = {}
    return own


def waited_seconds(topology: Topology, observations: Observations) -> float:
    """The longest wait that the log reports, apart from any stack."""
    waits = [process.record.waited_seconds for process in topology.processes]
    return max([0.0, *waits, *(throughput.starved_seconds for throughput in observations.throughput.values())])


def connecting_seconds(observations: Observations) -> float:
    """The least time from the last progress of a start to the dumps of its stacks."""
    seconds = [observations.told_seconds, observations.start_up_wait.seconds if observations.start_up_wait else 0.0]
    if observations.progress_at is not None and observations.dumped_at is not None:
        # The two clocks may be in different time zones, which differ by whole or half hours.
        apart = (observations.dumped_at - observations.progress_at) % DAY
        seconds.append(apart if apart < 3600 else apart % 1800 if apart < DAY - 3600 else 0.0)
    return max(seconds)


def is_in_start_up(topology: Topology, observations: Observations) -> bool:
    """Whether the files end before vLLM has served. An excerpt may lack the lines that say so, but show a step."""
    stacks = [process.record.stack for process in topology.processes]
    is_in_a_step = any(frames.is_in_a_step(stack) for stack in stacks)
    has_sign = observations.has_start or observations.has_failed_to_start or any(map(frames.is_in_start_up, stacks))
    return has_sign and not (observations.has_served or is_in_a_step or observations.sampled_seconds)


def backlogs(topology: Topology, observations: Observations) -> dict[int, Backlog]:
    """By replica, for those whose requests get no token. Times count back from the end of the observations."""
    processes = topology.processes
    if observations.sampled_seconds:
        return {p.replica: Backlog(starved_since=UNTIMED) for p in processes if _loops_without_work(p, topology)}
    if observations.is_asleep or any(p.place.doing in ("awaits_reply", "collective") or p.ending for p in processes):
        return {}
    return {
        replica: Backlog(throughput.last.requests, -throughput.starved_seconds, throughput.last.remote_kv)
        for replica, throughput in observations.throughput.items()
        if throughput.starved_seconds >= _STARVED_SECONDS
    }


def _loops_without_work(engine: ObservedProcess, topology: Topology) -> bool:
    """An engine that never rests has requests, and then some worker should be seen in the model."""
    workers = [process for process in topology.processes if process.is_worker and process.replica == engine.replica]
    if not (engine.is_engine and workers and engine.place.doing in ("moving", "busy")) or engine.place.is_starting:
        return False
    samples = engine.record.samples
    stacks = {frames.own_frames(stack) for worker in workers for sample in worker.record.samples for stack in sample}
    works = any(frames.runs_the_model(frame) for stack in stacks for frame in stack)
    loops = any(frames.is_in_engine_loop(sample[0]) for sample in samples)
    return loops and len(samples) >= _LEAST_SAMPLES and not works and not any(map(frames.awaits_a_request, samples))


def rests_or_works(topology: Topology) -> bool:
    """Whether the dumps show an idle engine, or workers that moved between two dumps."""
    dumped = [process for process in topology.processes if process.record.samples]
    rests = all(p.place.doing in ("idle", "awaits_rpc") for p in dumped) and any(p.is_engine for p in dumped)
    is_turning = all(process.place.doing in ("moving", "awaits_rpc") for process in dumped if process.is_worker)
    return rests or (is_turning and any(process.place.doing == "moving" for process in dumped))


def add_scrapes(observations: Observations) -> None:
    """Scrapes of vLLM's metrics show a stall if its token counters stood still while it had requests."""
    by_engine: dict[int, list[Scrape]] = {}
    for scrape in observations.scrapes:
        by_engine.setdefault(scrape.engine, []).append(scrape)
    for engine, scrapes in by_engine.items():
        # They may be given in any order, and only their time of day is known.
        is_timed, zero = all(scrape.time_of_day is not None for scrape in scrapes), scrapes[0].time_of_day or 0.0
        timed = [(((s.time_of_day or 0) - zero + DAY / 2) % DAY - DAY / 2 if is_timed else 0.0, s) for s in scrapes]
        timed.sort(key=lambda pair: (pair[0], pair[1].tokens or 0))
        last = timed[-1][1]
        still = [scrape.statistics(seconds) for seconds, scrape in timed if scrape.tokens == last.tokens]
        throughput = Throughput(still[0], still[0])
        for statistics in still[1:] if last.tokens is not None else ():
            throughput.add(statistics)
        logged = observations.throughput.get(engine)
        if len(still) == 1 and len(scrapes) > 1 and last.tokens is not None:
            observations.good_sign, observations.has_served = last.quote, True
        elif throughput.is_starved and not (logged and logged.starved_seconds > throughput.starved_seconds):
            observations.throughput[engine], observations.has_served = throughput, True
