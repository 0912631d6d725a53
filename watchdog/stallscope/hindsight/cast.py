"""Works out which process is which, and where each was last seen."""

import re
from dataclasses import dataclass, field

from stallscope.hindsight import places
from stallscope.hindsight.places import Place
from stallscope.model.testimony import MAX_PROCESSES, Sighting, Testimony, Who

_PARTS = ("DP", "PP", "PCP", "TP")


@dataclass
class Actor:
    name: str
    roles: tuple[str, ...]
    rank: int | None = None
    replica: int = 0
    pid: int | None = None
    sighting: Sighting = field(default_factory=Sighting)
    place: Place = Place("unknown")  # noqa: RUF009

    @property
    def is_worker(self) -> bool:
        return "worker" in self.roles

    @property
    def is_engine(self) -> bool:
        return "engine" in self.roles


@dataclass
class Cast:
    actors: list[Actor]
    config: dict[str, bool | int | str]
    notes: list[str]

    def size(self, name: str) -> int:
        return int(self.config.get(name, 1))

    @property
    def replica_size(self) -> int:
        return self.size("tp") * self.size("pp") * self.size("pcp")


def _index(title: str, part: str) -> int | None:
    found = re.search(rf"_{part}(\d{{1,5}})(?!\d)", title)
    return int(found[1]) if found else None


def _roles(who: Who, sighting: Sighting, is_v0: bool) -> set[str]:
    stacks = [places.main_thread(sample) for sample in sighting.samples[-1:]]
    seen = set().union(*map(places.roles, stacks or [sighting.ending.stack if sighting.ending else ()]))
    if who.title.startswith("EngineCore"):
        return {"engine"} | seen
    if re.match("api|DPCoord", who.title, re.IGNORECASE):
        return set()
    if "Worker" in who.title or who.rank is not None:
        return {"worker"} | seen
    if who == Who() and not stacks and (sighting.notices or sighting.ending or sighting.scheduler_output):
        return seen or ({"engine", "worker"} if is_v0 else {"engine"})  # these print with no prefix
    return seen


def _by_process(testimony: Testimony) -> list[tuple[Who, Sighting]]:
    """One process goes by several names: before it has its groups, after, and in a dump."""
    found: list[tuple[Who, Sighting]] = []
    by_pid: dict[tuple[int, str], int] = {}
    for who, sighting in sorted(testimony.sightings.items(), key=lambda item: -len(item[0].title)):
        position = by_pid.get((who.pid or 0, who.host)) if who.pid else None
        if position is None or not found[position][0].title.startswith(who.title):
            by_pid[who.pid or 0, who.host] = position = len(found)
            found.append((who, Sighting()))
        known, whole = found[position]
        whole.add(sighting)
        found[position] = (known._replace(rank=who.rank) if known.rank is None else known), whole
    return found


def _config(testimony: Testimony, seen: list[tuple[Who, Sighting]]) -> dict[str, bool | int | str]:
    config = dict(testimony.config)
    for part in _PARTS:
        if indexes := [index for who, _ in seen if (index := _index(who.title, part)) is not None]:
            config[part.lower()] = max(int(config.get(part.lower(), 1)), min(max(indexes) + 1, MAX_PROCESSES))
    stacks = [
        each
        for _, s in seen
        for each in (*(t for sample in s.samples[-1:] for t in sample), s.ending.stack if s.ending else ())
    ]
    files = {frame.file for stack in stacks for frame in stack}
    runners = {
        "v1/worker/gpu/model_runner.py": "v2",
        "v1/worker/gpu_model_runner.py": "v1",
        "vllm/worker/worker_base.py": "v0",
    }
    for end, runner in runners.items():
        if any(file.endswith(end) for file in files) and not (runner == "v0" and any("vllm/v1/" in f for f in files)):
            config.setdefault("runner", runner)
    if any(who.title == "VllmWorkerProcess" for who, _ in seen):
        config.setdefault("runner", "v0")
    return config


def cast_of(testimony: Testimony) -> Cast:
    seen = _by_process(testimony)
    cast = Cast([], _config(testimony, seen), [])
    found = [(who, s, roles) for who, s in seen if (roles := _roles(who, s, cast.config.get("runner") == "v0"))]
    if "tp" not in testimony.config and cast.config.keys() & {"tp", "pp", "dp"} == {"tp"}:  # only titles gave it
        cast.config["tp"] = max(cast.size("tp"), sum("worker" in roles for _, _, roles in found))
    has_own_workers = any(roles == {"worker"} for _, _, roles in found)
    is_one_process = not has_own_workers and (
        any(len(roles) == 2 for _, _, roles in found) or ("tp" in cast.config and cast.replica_size == 1)
    )
    named: dict[str, Actor] = {}
    unranked = []
    for who, sighting, roles in found:
        actor = _actor(who, roles | {"worker"} if is_one_process else roles, cast)
        actor.sighting = sighting
        if actor.is_worker and actor.rank is None:
            unranked.append(actor)
        else:
            _add(named, actor)
    _guess_ranks(unranked, named, cast)
    cast.actors = list(named.values())
    for actor in cast.actors:
        actor.place = _place(actor, testimony)
    return cast


def _actor(who: Who, roles: set[str], cast: Cast) -> Actor:
    replica = _index(who.title, "DP") or _index(who.title, "") or 0
    ordered = tuple(role for role in ("worker", "engine") if role in roles)
    if "worker" not in roles:
        return Actor(f"engine{replica}", ordered, None, replica, who.pid)
    rank = who.rank
    if local := re.search(r"rank=(\d{1,6})", who.title):
        rank = replica * cast.replica_size + int(local[1])
    elif who.title.startswith("EngineCore") or any(_index(who.title, part) is not None for part in _PARTS):
        rank = 0
        for part in _PARTS:
            rank = rank * cast.size(part.lower()) + (replica if part == "DP" else _index(who.title, part) or 0)
    elif rank is None and "engine" in roles and cast.config.get("runner") == "v0":
        rank = 0
    replica = rank // cast.replica_size if rank is not None and cast.size("dp") > 1 else 0
    return Actor(f"rank{rank}", ordered, rank, replica, who.pid)


def _add(named: dict[str, Actor], actor: Actor) -> None:
    known = named.setdefault(actor.name, actor)
    if known is not actor:
        known.sighting.add(actor.sighting)
        known.roles, known.pid = max(known.roles, actor.roles, key=len), known.pid or actor.pid


def _guess_ranks(unranked: list[Actor], named: dict[str, Actor], cast: Cast) -> None:
    """PIDs usually rise with rank. Where ranks are missing even that says nothing, and a process keeps its PID."""
    taken = {actor.rank for actor in named.values()} | ({0} if cast.config.get("runner") == "v0" else set())
    world = min(cast.replica_size * cast.size("dp"), MAX_PROCESSES) if "tp" in cast.config else 0
    free = [rank for rank in range(world or len(taken) + len(unranked) + 1) if rank not in taken]
    is_whole = not world or len(free) == len(unranked)
    for position, actor in enumerate(sorted(unranked, key=lambda each: each.pid or 0)):
        if is_whole:
            actor.rank, actor.name = free[position], f"rank{free[position]}"
            actor.replica = actor.rank // cast.replica_size if cast.size("dp") > 1 else 0
        else:
            actor.name = f"pid{actor.pid}" if actor.pid else f"process{position}"
        _add(named, actor)
    if len(unranked) > 1 and is_whole:
        cast.notes.append("Some workers do not give their rank, so it is guessed from the order of their PIDs.")


def _place(actor: Actor, testimony: Testimony) -> Place:
    sighting = actor.sighting
    # A stack that was read while it changed may be cut short.
    samples = [sample for sample in sighting.samples if places.anchor(sample)] or sighting.samples
    if samples:
        last = places.of(samples[-1])
        has_moved = len({places.anchor(sample) for sample in samples}) > 1
        is_idle = last.doing == "idle" and all(places.of(sample).doing == "idle" for sample in samples)
        # Dumps from a file may begin before the hang did.
        if (
            has_moved
            and not is_idle
            and (testimony.sampled_seconds or places.anchor(samples[-1]) != places.anchor(samples[-2]))
        ):
            return Place("moving", is_starting=last.is_starting)
        return last
    ending = sighting.ending
    if ending and ending.error == "rendezvous":
        return Place("rendezvous", is_starting=True)
    if ending and ending.kind in ("lost_peer", "timed_out", "sizes_differ") and ending.stack:
        place = places.of([ending.stack])
        if place.doing != "busy":
            return place
    if actor.is_engine and not actor.is_worker and (sighting.notices or (ending and ending.error == "RPC")):
        return Place("awaits_reply", is_starting=testimony.has_start and testimony.ready is None)
    if sighting.notices and not actor.is_engine and testimony.ready and _is_v0_notice(sighting):
        return Place("collective", "tp", "broadcast_object")
    return Place("unknown")


def _is_v0_notice(sighting: Sighting) -> bool:
    """V1's workers print theirs when they are merely idle."""
    return "No available block" in sighting.notices[0][1].text
