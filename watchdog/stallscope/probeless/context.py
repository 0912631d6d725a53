"""Puts observations in the form that the rules take. What was not observed is marked as not known.

Stacks give no number (UNNUMBERED, or `is_counted` is false), no digest (None) and no time (UNTIMED). The few times that
a log does give count back from the end of the observations, which is 0.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from stallscope.model.snapshot import (
    ENGINE_GROUP,
    UNNUMBERED,
    UNTIMED,
    Backlog,
    Call,
    Channel,
    Deployment,
    Identity,
    Mark,
    Membership,
    Observed,
    Operation,
    Process,
    Vitals,
    Wait,
    WaitKind,
)
from stallscope.probeless import inferences
from stallscope.probeless.observations import Ending, LoggedOperation, Observations
from stallscope.probeless.topology import ObservedProcess, Topology
from stallscope.vllm import frames

UNNAMED_GROUP = "unnamed"
"""A group whose operations have numbers, and whose name the log does not give."""


class DeploymentBuilder:
    def __init__(self, topology: Topology, observations: Observations, failures: dict[str, Ending]) -> None:
        self._topology, self._observations, self._failures = topology, observations, failures
        self._order = sorted(failures, key=lambda name: failures[name].at)
        self._groups: dict[str, list[Membership]] = {process.name: [] for process in topology.processes}
        self._waits: dict[str, Wait] = {}
        self._channels: dict[str, list[Channel]] = {process.name: [] for process in topology.processes}
        self._on_device = {process.name for process in topology.processes if process.place.doing == "device"}
        for key, name, members in self._groups_by_layout():
            self._add_placed(key, name, members)
        numbered, silent, by_replica = (defaultdict[object, list[ObservedProcess]](list) for _ in range(3))
        for process in topology.processes:
            for group in process.record.operations:
                numbered[group].append(process)
            if process.is_worker:
                by_replica[process.replica].append(process)
            if process.is_worker and not process.record.operations and process.rank is not None:
                silent[process.rank // topology.size("tp")].append(process)
        for group in sorted(map(str, numbered)):
            self._add_numbered(group, numbered[group], silent)
        for engine in topology.processes:
            if engine.is_engine and not engine.is_worker:
                self._add_queues(engine, by_replica[engine.replica])

    def deployment(self) -> Deployment:
        backlogs = inferences.backlogs(self._topology, self._observations)
        processes = tuple(self._process(process, backlogs) for process in self._topology.processes)
        return Deployment(self._observations.name or "vllm", processes, 0.0)

    def _groups_by_layout(self) -> Iterator[tuple[str, str, Sequence[ObservedProcess]]]:
        topology = self._topology
        workers = [process for process in topology.processes if process.is_worker]
        by_tp: dict[int, list[ObservedProcess]] = {}
        for process in workers:
            is_laid_out = process.rank is not None and (
                "tp" in topology.config or "dp" in topology.config or "pp" in topology.config
            )
            by_tp.setdefault((process.rank or 0) // topology.size("tp") if is_laid_out else 0, []).append(process)
        yield from ((f"tp{index}", "tp", members) for index, members in by_tp.items())
        # All of a replica's ranks take the same path, so the DP groups of one stage can be taken as one.
        by_stage: dict[int, list[ObservedProcess]] = {}
        for process in workers:
            by_stage.setdefault((process.rank or 0) // topology.size("tp") % topology.size("pp"), []).append(process)
        for stage, members in sorted(by_stage.items()):
            yield from ((f"{name}{stage}", name, members) for name in ("dp", "ep"))
        yield ENGINE_GROUP, ENGINE_GROUP, [process for process in topology.processes if process.is_engine]

    def _add_placed(self, key: str, name: str, members: Sequence[ObservedProcess]) -> None:
        """A group that stacks show. Those of its members that are in a collective are taken to be in the same one."""
        inside = {each.name for each in members if each.place.doing == "collective" and each.place.group == name}
        on_device = name == "tp" and any(member.place.doing == "device" for member in members)
        if len(members) < 2 or not (inside or on_device):
            return
        for position, process in enumerate(members):
            place, operations = process.place, tuple[Operation, ...]()
            if process.name in inside:
                root = 0 if place.kind in ("gather", "broadcast", "broadcast_object") else None
                call = Call(place.kind, place.purpose, root=root, site=place.site)
                opens_step = place.purpose == "batch" and not place.is_drafting
                operations = (_operation(UNNUMBERED, call, 0, opens_step=opens_step),)
                self._waits[process.name] = _wait(WaitKind.COLLECTIVE, key)
            side = Membership(key, name, len(members), position, UNNUMBERED, operations, is_counted=False)
            self._groups[process.name].append(side)

    def _add_numbered(
        self, group: str, seen: list[ObservedProcess], silent: Mapping[object, list[ObservedProcess]]
    ) -> None:
        """`silent` has the ranks without any numbered operation, by their TP group."""
        known = {process.name: process.record.operations[group] for process in seen}
        pending = {
            name: min(n) for name, each in known.items() if (n := [k for k, op in each.items() if op.is_pending])
        }
        # NCCL's watchdog reports every rank that is in the operation. A rank of that TP group without a line is behind.
        blocks = {(process.rank or 0) // self._topology.size("tp") for process in seen if process.name in pending}
        members = sorted(
            [*seen, *(each for block in blocks for each in silent[block])], key=lambda each: each.rank or 0
        )
        for position, process in enumerate(members):
            own: dict[int, LoggedOperation] = known.get(process.name, {})
            operations = tuple(
                _operation(number, Call(op.kind, "", op.dtype, site=frames.call_site(op.site)), op.size)
                for number, op in sorted(own.items())
            )
            name = UNNAMED_GROUP if group.startswith("?") else group
            issued = max(own, default=UNNUMBERED)
            side = Membership(f"#{group}", name, len(members), position, issued, operations, is_counted=bool(own))
            self._groups[process.name].append(side)
            if process.name in pending and process.name not in self._waits:
                self._on_device.add(process.name)

    def _add_queues(self, engine: ObservedProcess, workers: list[ObservedProcess]) -> None:
        rpc, reply = f"rpc{engine.name}", f"reply{engine.name}"
        self._channels[engine.name] += (_end_of(rpc, writes=True), _end_of(reply, writes=False))
        for worker in workers:
            self._channels[worker.name].append(_end_of(rpc, writes=False))
            if worker.place.doing == "awaits_rpc":
                self._waits[worker.name] = _wait(WaitKind.READ, rpc)
        # A stack does not say whose reply is awaited.
        at_work = [worker for worker in workers if worker.place.doing != "awaits_rpc" or _is_stopped(worker)] or workers
        is_turning = any(worker.place.doing == "moving" for worker in workers) and not any(map(_is_held, workers))
        if engine.place.doing == "awaits_reply" and at_work and not is_turning:
            self._channels[at_work[0].name].append(_end_of(reply, writes=True))
            self._waits[engine.name] = _wait(WaitKind.READ, reply)

    def _process(self, process: ObservedProcess, backlogs: dict[int, Backlog]) -> Process:
        name, place, failure = process.name, process.place, self._failures.get(process.name)
        wait = _wait(WaitKind.RENDEZVOUS) if place.doing == "rendezvous" else self._waits.get(name)
        if place.doing == "transfer":  # the pipeline's other stages are not known to be behind
            wait = _wait(WaitKind.READ)
        marks = tuple[Mark, ...]()
        if failure and failure.kind == "raised":
            alive = frozenset(self._order[self._order.index(name) :])
            marks = (Mark("raise", UNTIMED, alive, failure.error or "an exception", failure.stack),)
        config = {**self._topology.config, "dp_rank": process.replica}
        versions = {"vllm": self._observations.version} if self._observations.version else {}
        state, has_worked, *_ = process.record.vitals or ("unknown", 0)
        has_run_tokens = (process.record.scheduler_output or {}).get("total_num_scheduled_tokens")
        identity = Identity(name, process.roles, process.rank, config=config, versions=versions, has_loop=True)
        return Process(
            name=name,
            identity=replace(identity, has_listened=not place.is_starting),  # no step is counted that would show it
            alive=not (failure and failure.kind == "died"),
            pid=process.pid,
            phase="loading" if place.is_starting else "serving",
            heartbeat=UNTIMED,
            progress=UNTIMED,
            left_real_step=UNTIMED,
            busy=process.is_worker and (place.doing == "busy" or name in self._on_device),
            wait=wait,
            groups=tuple(self._groups[name]),
            channels=tuple(self._channels[name]),
            backlog=backlogs.get(process.replica, Backlog()) if process.is_engine else Backlog(),
            marks=marks,
            vitals=Vitals(state, 0.0 if has_worked or place.doing == "moving" else UNTIMED),
            device_issued=int(name in self._on_device),
            # One that asks whether any DP rank is unfinished, and has run no token, may follow an empty step.
            empty_steps=int(place.purpose == "finish" and not has_run_tokens),
            observed=Observed(place.doing, process.record.stack),
        )


def _is_stopped(process: ObservedProcess) -> bool:
    return process.record.vitals is not None and process.record.vitals.is_stopped


def _is_held(process: ObservedProcess) -> bool:
    return process.place.doing in ("collective", "device", "transfer")


def _operation(number: int, call: Call, size: int, *, opens_step: bool = False) -> Operation:
    return Operation(number, call, size, digest=None, openings=None, opens_step=opens_step, entered=UNTIMED, step=0)


def _wait(kind: WaitKind, target: str | None = None) -> Wait:
    """Queues are not counted, so the message that is waited for is taken to be the first, and not to be written yet."""
    return Wait(kind, target, 1 if kind is WaitKind.READ else UNNUMBERED, UNTIMED)


def _end_of(queue: str, *, writes: bool) -> Channel:
    return Channel(queue, writes, begun=UNNUMBERED, passed=UNNUMBERED)
