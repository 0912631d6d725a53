"""What follows from the observations, though no line says it: silent ranks, first failures, waits and backlogs."""

from stallscope.model.blind_spots import Unseen
from stallscope.model.snapshot import UNTIMED, Backlog
from stallscope.probeless.observations import MAX_PROCESSES, Ending, Observations
from stallscope.probeless.topology import ObservedProcess, Topology
from stallscope.vllm import frames
from stallscope.vllm.frames import Place
from stallscope.vllm.log_lines import QUEUE_NOTICE_SECONDS, RPC_TIMEOUT_SECONDS

_LEAST_SAMPLES = 50


def add_silent_ranks(topology: Topology, observations: Observations) -> None:
    """Every rank that waits prints NCCL's timeout or gloo's error, so in a whole log the others are suspects."""
    endings = [each for process in topology.processes if process.is_worker and (each := process.record.ending)]
    known = {process.rank for process in topology.processes if process.is_worker}
    is_whole = observations.has_start and not observations.has_gaps and None not in known and "tp" in topology.config
    world = min(topology.replica_size * topology.size("dp"), MAX_PROCESSES)
    if is_whole and any(each.error == "watchdog" for each in endings):
        missing = (rank for rank in range(world) if rank not in known)
        topology.processes += (
            ObservedProcess(f"rank{rank}", ("worker",), rank, rank // topology.replica_size) for rank in missing
        )
    elif not is_whole and any(each.error == "watchdog" for each in endings):
        topology.processes = [
            a for a in topology.processes if a.place.doing != "unknown" or a.record.ending or a.record.operations
        ]
        text = "The log may lack lines, so a rank's silence in it proves nothing."
        topology.notes.append(Unseen.LOG_INCOMPLETE.says(text))
    if observations.throughput and not any(process.is_engine for process in topology.processes):
        topology.processes += (
            ObservedProcess(f"engine{replica}", ("engine",), None, replica) for replica in observations.throughput
        )


def own_failures(topology: Topology, observations: Observations) -> dict[str, Ending]:
    """Exceptions and deaths, unless they came of a timeout or of a hang that the stacks show."""
    endings = {process.name: each for process in topology.processes if (each := process.record.ending)}
    causes = [each.at for each in endings.values() if each.kind in ("timed_out", "sizes_differ")]
    if any(process.record.samples for process in topology.processes):
        causes += (at for process in topology.processes for at, _ in process.record.notices[:1] if observations.ready)
    own = {
        n: each for n, each in endings.items() if each.kind in ("raised", "died") and all(each.at < at for at in causes)
    }
    if own:
        first = min(own.values(), key=lambda each: each.at)
        own = {
            n: each for n, each in own.items() if each.kind == first.kind and each.at.seconds - first.at.seconds <= 1
        }
        own = {n: each for n, each in own.items() if n.startswith("rank")} or own
        for process in topology.processes:
            process.place = Place("unknown", is_starting=process.place.is_starting)  # whatever came later is a result
            process.record.operations = {}
    return own


def waited_seconds(topology: Topology, observations: Observations) -> float:
    """The longest wait that the log reports, apart from any stack."""
    waits = [0.0]
    for process in topology.processes:
        notices, ending = process.record.notices, process.record.ending
        if notices and (process.is_engine or process.place.kind == "broadcast_object"):
            waits.append(notices[-1][0].seconds - notices[0][0].seconds + QUEUE_NOTICE_SECONDS)
        if ending and ending.kind == "timed_out":
            waits.append(QUEUE_NOTICE_SECONDS)
    waits += (last.at.seconds - first.at.seconds for first, last in observations.throughput.values())
    return max(waits)


def unanswered_seconds(topology: Topology, observations: Observations) -> float:
    """Only a step has a time limit, so an RPC's timeout shows that the engine has served."""
    waits = [0.0]
    for engine in (each for each in topology.processes if each.is_engine and not each.place.is_starting):
        notices, ending = engine.record.notices, engine.record.ending
        if notices and observations.has_served:
            waits.append(notices[-1][0].seconds - notices[0][0].seconds + QUEUE_NOTICE_SECONDS)
        if ending and ending.error == "RPC":
            waits.append(RPC_TIMEOUT_SECONDS)
    return max(waits)


def starting_seconds(observations: Observations) -> float:
    """The two clocks may be in different time zones, and those differ by half hours."""
    if observations.nccl_started is None or observations.dumped_at is None:
        return 0.0
    return (observations.dumped_at - observations.nccl_started) % 1800


def backlogs(topology: Topology, observations: Observations) -> dict[int, Backlog]:
    """By replica, for those whose requests get no token. Times count back from the end of the observations."""
    processes = topology.processes
    if observations.sampled_seconds:
        return {
            each.replica: Backlog(starved_since=UNTIMED) for each in processes if _loops_without_work(each, topology)
        }
    waits = ("awaits_reply", "collective")
    if observations.is_asleep or any(each.place.doing in waits or each.record.ending for each in processes):
        return {}
    return {
        replica: Backlog(last.running + last.waiting, -starved, last.remote_kv)
        for replica, (first, last) in observations.throughput.items()
        if (starved := last.at.seconds - first.at.seconds + observations.silent_seconds(last)) >= QUEUE_NOTICE_SECONDS
    }


def _loops_without_work(engine: ObservedProcess, topology: Topology) -> bool:
    """An engine that never rests has requests, and then some worker should be seen in the model."""
    workers = [each for each in topology.processes if each.is_worker and each.replica == engine.replica]
    if not (engine.is_engine and workers and engine.place.doing in ("moving", "busy")) or engine.place.is_starting:
        return False
    samples = engine.record.samples
    stacks = {frames.own_frames(stack) for each in workers for sample in each.record.samples for stack in sample}
    works = any(frames.runs_the_model(frame) for stack in stacks for frame in stack)
    loops = any(frames.is_in_engine_loop(sample[0]) for sample in samples)
    return loops and len(samples) >= _LEAST_SAMPLES and not works and not any(map(frames.awaits_a_request, samples))


def rests_or_works(topology: Topology) -> bool:
    """Whether the dumps show an idle engine, or workers that moved between two dumps."""
    dumped = [process for process in topology.processes if process.record.samples]
    rests = all(p.place.doing in ("idle", "awaits_rpc") for p in dumped) and any(p.is_engine for p in dumped)
    is_turning = all(process.place.doing in ("moving", "awaits_rpc") for process in dumped if process.is_worker)
    return rests or (is_turning and any(process.place.doing == "moving" for process in dumped))
