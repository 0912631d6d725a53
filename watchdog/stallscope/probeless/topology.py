"""Works out which process is which, and where each was last seen."""

from dataclasses import dataclass, field

from stallscope.model.blind_spots import BlindSpot, Unseen
from stallscope.probeless.observations import MAX_PROCESSES, EndingKind, Observations, ProcessId, ProcessRecord
from stallscope.vllm import frames, launch_config
from stallscope.vllm import processes as titles
from stallscope.vllm.frames import Place


@dataclass
class ObservedProcess:
    name: str
    roles: tuple[str, ...]
    rank: int | None = None
    replica: int = 0
    pid: int | None = None
    record: ProcessRecord = field(default_factory=ProcessRecord)
    place: Place = Place("unknown")  # noqa: RUF009

    @property
    def ending(self) -> EndingKind | None:
        return self.record.ending.kind if self.record.ending else None

    @property
    def is_worker(self) -> bool:
        return "worker" in self.roles

    @property
    def is_engine(self) -> bool:
        return "engine" in self.roles


@dataclass
class Topology:
    processes: list[ObservedProcess]
    config: dict[str, bool | int | str]
    notes: list[BlindSpot]

    def size(self, name: str) -> int:
        return int(self.config.get(name, 1))

    @property
    def replica_size(self) -> int:
        return self.size("tp") * self.size("pp") * self.size("pcp")


def _roles(process_id: ProcessId, record: ProcessRecord, is_v0: bool) -> set[str]:
    seen = frames.roles(record.stack)
    is_unnamed = not titles.is_vllms(process_id.title)  # it has no prefix, or only that of the Ray actor around it
    if titles.is_engine(process_id.title):
        return {"engine"} | seen
    if titles.is_front_end(process_id.title):
        return set()
    if (titles.is_worker(process_id.title) and titles.is_vllms(process_id.title)) or process_id.rank is not None:
        return {"worker"} | seen
    if is_unnamed and not record.samples and (record.notices or record.ending or record.scheduler_output):
        return seen or ({"engine", "worker"} if is_v0 else {"engine"})  # these print with no prefix
    return seen or ({"worker"} if frames.is_connecting(record.stack) else set())


def _by_process(observations: Observations) -> list[tuple[ProcessId, ProcessRecord]]:
    """One process goes by several names: before it has its groups, after, and in a dump."""
    found: list[tuple[ProcessId, ProcessRecord]] = []
    by_pid: dict[tuple[int, str], int] = {}
    for process_id, record in sorted(observations.records.items(), key=lambda item: -len(item[0].title)):
        position = by_pid.get((process_id.pid or 0, process_id.host)) if process_id.pid else None
        if position is None or not found[position][0].title.startswith(process_id.title):
            by_pid[process_id.pid or 0, process_id.host] = position = len(found)
            found.append((process_id, ProcessRecord()))
        known, whole = found[position]
        whole.add(record)
        found[position] = (known._replace(rank=process_id.rank) if known.rank is None else known), whole
    return found


def _config(observations: Observations, seen: list[tuple[ProcessId, ProcessRecord]]) -> dict[str, bool | int | str]:
    config = dict(observations.config)
    for axis in titles.AXES:
        if indexes := [index for process_id, _ in seen if (index := titles.index(process_id.title, axis)) is not None]:
            config[axis.lower()] = max(int(config.get(axis.lower(), 1)), min(max(indexes) + 1, MAX_PROCESSES))
    stacks = [stack for _, record in seen for sample in record.samples[-1:] for stack in sample]
    stacks += (record.ending.stack for _, record in seen if record.ending)
    if runner := frames.runner(stacks) or (
        "v0" if any(titles.is_v0_worker(process_id.title) for process_id, _ in seen) else None
    ):
        config.setdefault("runner", runner)
    # V1 had left the gather of the logits for an all-gather before it could run Medusa.
    kinds = {op.kind for _, record in seen for group in record.operations.values() for op in group.values()}
    if config.get("spec_method") == "medusa" and "gather" in kinds and not observations.version:
        config.setdefault("runner", "v0")
    return config


def topology_of(observations: Observations) -> Topology:
    seen = _by_process(observations)
    topology = Topology([], _config(observations, seen), [])
    if not observations.sampled_seconds:
        launch_config.check_sizes(topology.config)
    found = [
        (process_id, s, roles)
        for process_id, s in seen
        if (roles := _roles(process_id, s, topology.config.get("runner") == "v0"))
    ]
    if "tp" not in observations.config and topology.config.keys() & {"tp", "pp", "dp"} == {"tp"}:  # only titles gave it
        topology.config["tp"] = max(topology.size("tp"), sum("worker" in roles for _, _, roles in found))
    has_own_workers = any(roles == {"worker"} for _, _, roles in found)
    is_one_process = not has_own_workers and (
        any(len(roles) == 2 for _, _, roles in found) or ("tp" in topology.config and topology.replica_size == 1)
    )
    named: dict[str, ObservedProcess] = {}
    unranked = []
    for process_id, record, roles in found:
        process = _process(process_id, roles | {"worker"} if is_one_process else roles, topology)
        process.record = record
        if process.is_worker and process.rank is None:
            unranked.append(process)
        else:
            _add(named, process)
    _guess_ranks(unranked, named, topology, by_pid=observations.pids_follow_ranks)
    topology.processes = list(named.values())
    for process in topology.processes:
        process.place = _place(process, observations)
    return topology


def _process(process_id: ProcessId, roles: set[str], topology: Topology) -> ObservedProcess:
    replica = titles.replica(process_id.title)
    ordered = tuple(role for role in ("worker", "engine") if role in roles)
    if "worker" not in roles:
        return ObservedProcess(f"engine{replica}", ordered, None, replica, process_id.pid)
    rank = process_id.rank
    if (local := titles.local_rank(process_id.title)) is not None:
        rank = replica * topology.replica_size + local
    elif titles.is_engine(process_id.title) or any(
        titles.index(process_id.title, axis) is not None for axis in titles.AXES
    ):
        rank = 0
        for axis in titles.AXES:
            rank = rank * topology.size(axis.lower()) + (
                replica if axis == "DP" else titles.index(process_id.title, axis) or 0
            )
    elif rank is None and "engine" in roles and topology.config.get("runner") == "v0":
        rank = 0
    replica = rank // topology.replica_size if rank is not None and topology.size("dp") > 1 else 0
    return ObservedProcess(f"rank{rank}", ordered, rank, replica, process_id.pid)


def _add(named: dict[str, ObservedProcess], process: ObservedProcess) -> None:
    known = named.setdefault(process.name, process)
    if known is not process:
        known.record.add(process.record)
        known.roles, known.pid = max(known.roles, process.roles, key=len), known.pid or process.pid


def _guess_ranks(
    unranked: list[ObservedProcess], named: dict[str, ObservedProcess], topology: Topology, *, by_pid: bool
) -> None:
    """PIDs usually rise with rank. Where ranks are missing even that says nothing, and a process keeps its PID."""
    taken = {process.rank for process in named.values()} | ({0} if topology.config.get("runner") == "v0" else set())
    world = min(topology.replica_size * topology.size("dp"), MAX_PROCESSES) if "tp" in topology.config else 0
    free = [rank for rank in range(world or len(taken) + len(unranked) + 1) if rank not in taken]
    is_whole = (not world or len(free) == len(unranked)) and (by_pid or len(unranked) == 1)
    for position, process in enumerate(sorted(unranked, key=lambda process: process.pid or 0)):
        if is_whole:
            process.rank, process.name = free[position], f"rank{free[position]}"
            process.replica = process.rank // topology.replica_size if topology.size("dp") > 1 else 0
        else:
            process.name = f"pid{process.pid}" if process.pid else f"process{position}"
        _add(named, process)
    if len(unranked) > 1 and is_whole:
        text = "Some workers do not log their rank, so it is guessed from the order of their PIDs."
        topology.notes.append(Unseen.RANKS_GUESSED.says(text))


def _place(process: ObservedProcess, observations: Observations) -> Place:
    record = process.record
    # A stack that was read while it changed may be cut short.
    samples = [sample for sample in record.samples if frames.anchor(sample)] or record.samples
    if samples:
        last = frames.of(samples[-1])
        # A trimmed dump may lack the outer frames of a start. While it serves, a rank may connect to a trainer.
        if not (observations.has_served or observations.sampled_seconds) and frames.is_connecting(record.stack):
            last = last._replace(doing="busy" if last.doing == "busy" else "rendezvous", is_starting=True)
        has_moved = len({frames.anchor(sample) for sample in samples}) > 1
        is_idle = last.doing == "idle" and all(frames.of(sample).doing == "idle" for sample in samples)
        # Dumps from a file may begin before the hang did.
        if (
            has_moved
            and not is_idle
            and (observations.sampled_seconds or frames.anchor(samples[-1]) != frames.anchor(samples[-2]))
        ):
            return Place("moving", is_starting=last.is_starting)
        return last
    ending = record.ending
    if ending and ending.error == "rendezvous":
        return Place("rendezvous", is_starting=True)
    if ending and ending.kind in ("lost_peer", "timed_out", "sizes_differ") and ending.stack:
        place = frames.of([ending.stack])
        if place.doing != "busy":
            return place
    if process.is_engine and not process.is_worker and (record.notices or (ending and ending.error == "RPC")):
        return Place("awaits_reply", is_starting=observations.has_start and not observations.is_initialised)
    if record.notices and not process.is_engine and observations.is_initialised and record.notices[0].is_v0:
        return Place("collective", "tp", "broadcast_object")
    return Place("unknown")
