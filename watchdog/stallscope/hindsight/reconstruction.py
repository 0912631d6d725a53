"""Builds the snapshot that a probe would have given, as far as the testimony goes.

A stack gives no numbers, so a rank in a collective has issued operation 1 of that group, and a rank elsewhere none.
"""

import zlib
from collections.abc import Iterator, Sequence

from stallscope.hindsight import places
from stallscope.hindsight.cast import Actor, Cast
from stallscope.model.snapshot import (
    ENGINE_GROUP,
    Backlog,
    Call,
    Channel,
    Deployment,
    Identity,
    Mark,
    Membership,
    Operation,
    Process,
    Vitals,
    Wait,
    WaitKind,
)
from stallscope.model.testimony import Ending, Issued, Testimony

NOW = 1e6
_LONG_AGO = 1.0


class Reconstruction:
    def __init__(self, cast: Cast, testimony: Testimony, failures: dict[str, Ending], seconds: float) -> None:
        """`seconds` is for how long things are known to have stood still."""
        self._cast, self._testimony, self._failures, self._since = cast, testimony, failures, NOW - seconds
        self._order = sorted(failures, key=lambda name: failures[name].at)
        self._groups: dict[str, list[Membership]] = {actor.name: [] for actor in cast.actors}
        self._waits: dict[str, Wait] = {}
        self._channels: dict[str, list[Channel]] = {actor.name: [] for actor in cast.actors}
        self._on_device = {actor.name for actor in cast.actors if actor.place.doing == "device"}
        for key, name, members in self._groups_by_layout():
            self._add_placed(key, name, members)
        for group in sorted({group for actor in cast.actors for group in actor.sighting.operations}):
            self._add_numbered(group)
        for engine in cast.actors:
            if engine.is_engine and not engine.is_worker:
                self._add_queues(engine)

    def deployment(self, name: str, backlogs: dict[int, Backlog]) -> Deployment:
        return Deployment(name, tuple(self._process(actor, backlogs) for actor in self._cast.actors), NOW)

    def _groups_by_layout(self) -> Iterator[tuple[str, str, Sequence[Actor]]]:
        cast = self._cast
        workers = [actor for actor in cast.actors if actor.is_worker]
        by_tp: dict[int, list[Actor]] = {}
        for actor in workers:
            is_laid_out = actor.rank is not None and ("tp" in cast.config or "dp" in cast.config or "pp" in cast.config)
            by_tp.setdefault((actor.rank or 0) // cast.size("tp") if is_laid_out else 0, []).append(actor)
        yield from ((f"tp{index}", "tp", members) for index, members in by_tp.items())
        # All of a replica's ranks take the same path, so the DP groups of one stage can be taken as one.
        for stage in range(cast.size("pp")):
            members = [each for each in workers if (each.rank or 0) // cast.size("tp") % cast.size("pp") == stage]
            yield from ((f"{name}{stage}", name, members) for name in ("dp", "ep"))
        yield ENGINE_GROUP, ENGINE_GROUP, [actor for actor in cast.actors if actor.is_engine]

    def _add_placed(self, key: str, name: str, members: Sequence[Actor]) -> None:
        inside = {a.name for a in members if a.place.doing == "collective" and a.place.group == name}
        # A host that waits for its GPU has issued the step's TP collectives.
        beyond = self._on_device.intersection(actor.name for actor in members) if name == "tp" else set()
        if len(members) < 2 or not (inside or beyond):
            return
        for position, actor in enumerate(members):
            place, operations = actor.place, ()
            if actor.name in inside:
                root = 0 if place.kind in ("gather", "broadcast", "broadcast_object") else None
                call = Call(place.kind, place.purpose, root=root, site=place.site)
                opens_step = place.purpose == "batch" and not place.is_drafting
                operations = (_operation(1, call, 0, opens_step=opens_step),)  # type: ignore[assignment]
                self._waits[actor.name] = Wait(WaitKind.COLLECTIVE, key, 1, self._since)
            issued = int(actor.name in inside | beyond)
            self._groups[actor.name].append(Membership(key, name, len(members), position, issued, operations))

    def _add_numbered(self, group: str) -> None:
        cast = self._cast
        known = {actor.name: each for actor in cast.actors if (each := actor.sighting.operations.get(group))}
        pending = {
            name: min(n) for name, each in known.items() if (n := [k for k, op in each.items() if op.is_pending])
        }
        # A rank that no watchdog line speaks of has not got that far, if it is in the same TP group.
        blocks = {(actor.rank or 0) // cast.size("tp") for actor in cast.actors if actor.name in pending}
        silent = [a for a in cast.actors if a.is_worker and not a.sighting.operations and a.rank is not None]
        members = [
            a for a in cast.actors if a.name in known or (a in silent and (a.rank or 0) // cast.size("tp") in blocks)
        ]
        for position, actor in enumerate(members):
            own: dict[int, Issued] = known.get(actor.name, {})
            operations = tuple(
                _operation(number, Call(op.kind, "", op.dtype, site=places.call_site(op.site)), op.size)
                for number, op in sorted(own.items())
            )
            issued = max(own, default=min(pending.values(), default=1) - 1)
            name = "unnamed" if group.startswith("?") else group
            self._groups[actor.name].append(Membership(f"#{group}", name, len(members), position, issued, operations))
            if actor.name in pending and actor.name not in self._waits:
                self._on_device.add(actor.name)

    def _add_queues(self, engine: Actor) -> None:
        workers = [each for each in self._cast.actors if each.is_worker and each.replica == engine.replica]
        rpc, reply = f"rpc{engine.name}", f"reply{engine.name}"
        self._channels[engine.name] += (Channel(rpc, True, 0, 0), Channel(reply, False, 0, 0))
        for worker in workers:
            self._channels[worker.name].append(Channel(rpc, False, 0, 0))
            if worker.place.doing == "awaits_rpc":
                self._waits[worker.name] = Wait(WaitKind.READ, rpc, 1, self._since)
        # A stack does not say whose reply is awaited.
        at_work = [each for each in workers if each.place.doing != "awaits_rpc" or _is_stopped(each)] or workers
        is_turning = any(each.place.doing == "moving" for each in workers) and not any(map(_is_held, workers))
        if engine.place.doing == "awaits_reply" and at_work and not is_turning:
            self._channels[at_work[0].name].append(Channel(reply, True, 0, 0))
            self._waits[engine.name] = Wait(WaitKind.READ, reply, 1, self._since)

    def _process(self, actor: Actor, backlogs: dict[int, Backlog]) -> Process:
        place, sighting, failure = actor.place, actor.sighting, self._failures.get(actor.name)
        wait = (
            Wait(WaitKind.RENDEZVOUS, None, 0, self._since)
            if place.doing == "rendezvous"
            else self._waits.get(actor.name)
        )
        if place.doing == "transfer":  # the pipeline's other stages are not known to be behind
            wait = Wait(WaitKind.READ, None, 1, self._since)
        marks = ()
        if failure and failure.kind == "raised":
            position = self._order.index(actor.name)
            mark = Mark(
                "raise", position, frozenset(self._order[position:]), failure.error or "an exception", failure.stack
            )
            marks = (mark,)  # type: ignore[assignment]
        ran_tokens = (sighting.scheduler_output or {}).get("total_num_scheduled_tokens")
        config = {**self._cast.config, "dp_rank": actor.replica}
        versions = {"vllm": self._testimony.version} if self._testimony.version else {}
        last_work = NOW if place.doing == "moving" else self._since
        vitals = sighting.vitals or Vitals("unknown", last_work)
        return Process(
            name=actor.name,
            identity=Identity(actor.name, actor.roles, actor.rank, config=config, versions=versions, has_loop=True),
            alive=not (failure and failure.kind == "died"),
            pid=actor.pid,
            phase="loading" if place.is_starting else "serving",
            heartbeat=self._since,
            progress=self._since,
            busy=actor.is_worker and (place.doing == "busy" or actor.name in self._on_device),
            wait=wait,
            groups=tuple(self._groups[actor.name]),
            channels=tuple(self._channels[actor.name]),
            empty_steps=int(place.purpose == "finish" and not ran_tokens),  # as far as is known, it ran no token
            backlog=backlogs.get(actor.replica, Backlog()) if actor.is_engine else Backlog(),
            marks=marks,
            vitals=vitals._replace(last_work=max(last_work, vitals.last_work)),
            device_issued=int(actor.name in self._on_device),
        )


def _is_stopped(actor: Actor) -> bool:
    return actor.sighting.vitals is not None and actor.sighting.vitals.is_stopped


def _is_held(actor: Actor) -> bool:
    return actor.place.doing in ("collective", "device", "transfer")


def _operation(number: int, call: Call, size: int, *, opens_step: bool = False) -> Operation:
    return Operation(number, call, size, zlib.crc32(repr((call.form, size)).encode()), 0, opens_step, _LONG_AGO, 0)
