"""One reading of every watched process. Times are seconds on the reader's monotonic clock."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Final, Literal, NamedTuple

from stallscope.model.blind_spots import BlindSpot
from stallscope.model.outcomes import Moment as Moment
from stallscope.model.outcomes import Outcomes
from stallscope.model.rescue import RescueState
from stallscope_probe.journal.layout import SPLIT_SHIFT

Config = Mapping[str, bool | int | str]
Phase = Literal["loading", "compiling", "capturing", "serving", "sleeping"]
ENGINE_GROUP = "dp_engines"
ACROSS_REPLICAS = frozenset({"dp", "ep"})
COORDINATOR = "coordinator0"

UNNUMBERED = 0
"""In place of the number of an operation or a message, which a stack does not give."""
UNTIMED = -math.inf
"""In place of a time before the reading that logs and stacks do not give."""


@dataclass(frozen=True)
class Frame:
    function: str
    file: str
    line: int


Stack = tuple[Frame, ...]
"""Innermost frame first."""


Doing = Literal[
    "collective", "transfer", "device", "rendezvous", "awaits_rpc", "awaits_reply", "idle", "busy", "moving", "unknown"
]


class Observed(NamedTuple):
    """What the rules are told of a process that has no probe, in place of counters and times."""

    doing: Doing
    stack: Stack
    """The frames of its last dump, or of its traceback."""


@dataclass(frozen=True)
class Call:
    """An operation's form, on which ranks must agree, and its call site, on which they need not."""

    kind: str
    transport: str
    dtype: str | None = None
    reduce_op: str | None = None
    root: int | None = None
    site: tuple[Frame, ...] = ()

    @cached_property
    def form(self) -> tuple[object, ...]:
        return self.kind, self.transport, self.dtype, self.reduce_op, self.root


class Operation(NamedTuple):
    number: int
    call: Call
    size: int
    """What ranks must agree on: `elements` and `split` in one number, or 0 for the kinds whose sizes may differ."""
    digest: int | None
    """A running hash of every operation's form and size so far. None without the probe."""
    openings: int | None
    """A running hash of where steps began. Ranks that differ here are out of step. None without the probe."""
    opens_step: bool
    entered: Moment
    step: int
    draft_pass: int = 0
    round: int = 0
    """The rounds that the engine had finished, if an engine issued it."""
    sent: int = 0
    """The RPCs that the engine had sent, if an engine issued it."""
    replayed: bool = False

    @property
    def elements(self) -> int:
        return self.size - (self.split << SPLIT_SHIFT)

    @property
    def split(self) -> int:
        """A checksum of the ranks' shares, for a collective in which they are uneven."""
        return self.size >> SPLIT_SHIFT if self.digest is not None else 0


class Step(NamedTuple):
    serial: int
    kind: Literal["real", "dummy"]
    tokens: int
    requests: int
    received: int
    """The number of the RPC that it ran in."""
    opened: Moment
    target_passes: int = 0
    draft_passes: int = 0
    empty_steps: int = 0
    """The empty steps that followed this one."""
    undrafted_length: int = 0
    """Its longest request, if it skipped its drafter."""


class Membership(NamedTuple):
    """One process's side of a group."""

    id: str | None
    name: str
    size: int
    position: int
    issued: int
    operations: tuple[Operation, ...] = ()
    """The operations in ascending order. There are gaps, since a source reads more only where ranks differ or wait."""
    background: int = 0
    required: bool = True
    is_counted: bool = True
    """If this is false, `issued` is not known, and `operations` holds at most the one that the process was seen in."""

    def at(self, number: int) -> Operation | None:
        for operation in reversed(self.operations):  # a loop, since the rules ask this for every rank
            if operation.number == number:
                return operation
        return None


class Channel(NamedTuple):
    """One process's end of a message queue, or of one direction between two ranks."""

    id: str
    writes: bool
    begun: int
    """At the writing end: messages written, or handed to another thread to write. At the other end: messages read."""
    passed: int
    background: int = 0
    peer: tuple[str, int] | None = None
    """For a pair: the id of the group, and the other end's position in it."""

    @property
    def is_queue(self) -> bool:
        return self.peer is None


class WaitKind(enum.Enum):
    COLLECTIVE = "collective"
    READ = "read"
    WRITE = "write"
    RENDEZVOUS = "rendezvous"


class Wait(NamedTuple):
    kind: WaitKind
    target: str | None
    """The id of the group or channel."""
    number: int
    since: Moment
    blocking: bool = True


@dataclass(frozen=True)
class Mark:
    """The first time that a process got a stop signal, ended others, exited, or raised; and who lived then."""

    cause: Literal["signal", "teardown", "exit", "raise"]
    at: Moment
    alive: frozenset[str] | None = None
    """The keys of the other processes that lived at that moment, if known."""
    error: str | None = None
    site: tuple[Frame, ...] = ()
    in_wait: bool = False
    marks_signals: bool = False
    """True for a teardown at which the probe's handler was still in place, so that a signal would have left a mark."""
    dead: frozenset[str] | None = None
    """The keys of those that had died by then. It outweighs `alive`, which also lacks any whose journal was deleted."""
    by_sidecar: bool = False
    """True for the SIGKILL with which a sidecar ended a hang."""


@dataclass(frozen=True)
class StalledRequest:
    id: str
    state: str
    """As vLLM names it."""
    age_seconds: float
    still_seconds: float
    """For how long the scheduler has run and left it as it is."""
    kv_connector: str | None = None


class Backlog(NamedTuple):
    """An engine's unfinished requests."""

    requests: int = 0
    starved_since: Moment | None = None
    remote_kv: int = 0
    oldest_seconds: float = 0.0
    schedules: int = 0
    nothing_to_run_at: Moment = 0.0
    """When the scheduler last ran with none but requests that it is known to leave aside."""
    thrashing_since: Moment | None = None
    """Since when the scheduler has only preempted and recomputed."""


class Occupation:
    """What a quiet process's stack and children show it to be doing."""

    COMPILING: Final = "compiling"
    IN_COMPILER: Final = "in-compiler"
    """The stack is inside a compiler and the process is idle, as on a stale lock."""
    MEETING: Final = "meeting"
    """The stack is in a rendezvous, a store or a weight transfer."""


class GpuUse(str, enum.Enum):
    """What NVML shows of a GPU."""

    IDLE = "idle"
    SPINNING = "spinning"
    """A kernel runs without any memory activity, as one does that waits for a peer."""
    WORKING = "working"


class StartPlace(str, enum.Enum):
    """Where its stack shows a process to be in vLLM's start."""

    NCCL_START = "nccl_start"
    RENDEZVOUS = "rendezvous"
    RAY_PLACEMENT = "ray_placement"
    CHILD = "child"
    """It waits for a process that it has started."""
    OTHER_PROCESS = "other_process"
    """It waits for any other of vLLM's processes."""
    EVENT_LOOP = "event_loop"
    """An API server awaits an engine's answer, or one of its own threads."""
    DOWNLOAD = "download"
    WEIGHTS = "weights"
    COMPILER = "compiler"
    ELSEWHERE = "elsewhere"

    @property
    def is_wait(self) -> bool:
        return self not in (StartPlace.DOWNLOAD, StartPlace.WEIGHTS, StartPlace.COMPILER, StartPlace.ELSEWHERE)


class Vitals(NamedTuple):
    """What the kernel says of a process that has been quiet for a while."""

    state: str
    """As psutil names it, or `paused` by a profiler, or one of `Occupation`."""
    last_work: Moment
    """The last sign of work in its stack, I/O, memory or children; at the earliest, when sampling began."""
    gpu: GpuUse | None = None
    computing_until: Moment = 0.0
    """Until when its forward pass counts as work, unless a later sample says more."""
    rdma_errors: Mapping[str, int] = {}
    """By how much its node's RDMA error counters have risen since just before its last progress."""
    start_place: StartPlace | None = None
    """None once vLLM serves, and while the process runs a script's own code."""
    awaited_children: tuple[int, ...] = ()
    """In a start: the PIDs of the children without a journal that it waits for."""

    @property
    def is_stopped(self) -> bool:
        return self.state in ("stopped", "tracing-stop")


@dataclass(frozen=True)
class PatchState:
    id: str
    state: Literal["applied", "not_needed", "off", "refused"]
    reason: str
    code: str = "other"


@dataclass(frozen=True)
class Setup:
    """How vLLM was started. The probe records only values that are safe to publish."""

    model: str | None = None
    architecture: str | None = None
    command: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Identity:
    key: str
    """Unique among all processes, past and present."""
    roles: tuple[str, ...] = ()
    rank: int | None = None
    deployment: str = "vllm"
    launch: str = ""
    root: bool = False
    """No probed process started it."""
    supervisor: str | None = None
    host: str = ""
    node: str | None = None
    """The machine's name, from STALLSCOPE_NODE. In a pod, `host` is the pod's."""
    setup: Setup | None = None
    started: Moment = 0.0
    config: Config = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    runner: str | None = None
    has_loop: bool = False
    """An engine that steps by itself, and not when a script calls it."""
    gpu: str | None = None
    gpu_name: str | None = None
    patches: tuple[PatchState, ...] = ()
    blind_spots: tuple[str, ...] = ()
    uid: int | None = None
    """The owner of its journal, as the kernel gives it."""
    boot: str = ""
    """Times of two boots cannot be compared."""
    ended_groups: frozenset[str] = frozenset()
    """The ids of groups that it has destroyed. Their other members may have forgotten them."""
    blind_spot_codes: Mapping[str, str] = field(default_factory=dict)
    """The code of each text in `blind_spots`."""
    coordinator_pid: int | None = None
    """The PID of the DP coordinator that it started, while that lives. It is only shown, and never signalled."""
    is_ray_actor: bool = False
    hot_path: str = "python"
    hot_path_reason: str = ""
    """Why it is not `compiled`."""
    port: int | None = None
    """The port on which a front end is to serve HTTP."""
    has_listened: bool = False
    bug_facts: Config = field(default_factory=dict)
    """More of its config, on which only known bugs depend."""
    rescue: RescueState | None = None
    """Only an API server with STALLSCOPE_ON_HANG=rescue has it."""

    @property
    def order(self) -> tuple[float, str]:
        """By age. A key alone will not do, since it holds the wall clock, which can step back."""
        return self.started, self.key

    @property
    def replica(self) -> int:
        return int(self.config.get("dp_rank", 0))

    @cached_property
    def name(self) -> str:
        if "worker" in self.roles:
            return f"rank{self.rank or 0}"
        return f"engine{self.replica}" if "engine" in self.roles else "frontend"


_NO_HAND_OVERS: Mapping[str, float | None] = {}


class Process(NamedTuple):
    name: str
    identity: Identity
    alive: bool = True
    pid: int | None = None
    """As the kernel names the holder of the journal's lock to us; None when dead or in a hidden namespace."""
    phase: Phase = "serving"
    blind: frozenset[str] = frozenset()
    steady: bool = True
    """Its counters stood still while they were read, so they belong to one moment."""
    heartbeat: Moment = 0.0
    progress: Moment = 0.0
    busy: bool = False
    wait: Wait | None = None
    broken_wait: Wait | None = None
    groups: tuple[Membership, ...] = ()
    channels: tuple[Channel, ...] = ()
    steps: Sequence[Step] = ()
    """The latest steps, in ascending order."""
    real_steps: int = 0
    dummy_steps: int = 0
    empty_steps: int = 0
    left_real_step: Moment = 0.0
    """When an empty or a dummy step last followed a real one."""
    backlog: Backlog = Backlog()
    marks: tuple[Mark, ...] = ()
    vitals: Vitals | None = None
    device_issued: int = 0
    device_finished: int = 0
    """Device marks: how far the host has queued work, and how far the GPU has got."""
    origin: str | None = None
    """The peer that reported it; None on this node."""
    seen: float | None = None
    """For a process on another node, a time no later than that node's reading."""
    remote_pid: int | None = None
    observed: Observed | None = None
    """For a process without the probe. Its counters are unused, and its times are UNTIMED unless a log has them."""
    hand_overs: Mapping[str, Moment | None] = _NO_HAND_OVERS
    """The hand-overs on a request's way that its probe watches, each with the time since which it has been held."""
    rpc: str | None = None
    """The last RPC that a worker read."""
    task_since: Moment | None = None
    """When that RPC began, while it runs and if it is no part of a step. Such an RPC is called a task."""
    computed_at: Moment = 0.0
    """When its probe last saw it use the CPU, as far as it could tell for something other than a wait."""
    outside_at: Moment = 0.0
    """When a task last queued an operation on a communicator that is not one of vLLM's groups."""
    paused: bool = False
    outcomes: Outcomes | None = None
    """What becomes of its requests. Only API servers and engines count that, from release 0.3.0."""

    @property
    def is_compiling(self) -> bool:
        return self.vitals is not None and self.vitals.state == Occupation.COMPILING

    @property
    def device_is_behind(self) -> bool:
        return self.device_finished < self.device_issued

    @property
    def runs_step(self) -> bool:
        return self.busy or self.device_is_behind

    @property
    def owes_reply(self) -> bool:
        return any(channel.writes and channel.begun > channel.passed for channel in self.channels)

    @property
    def is_worker(self) -> bool:
        return "worker" in self.identity.roles

    @property
    def is_engine(self) -> bool:
        return "engine" in self.identity.roles

    @property
    def is_stopped(self) -> bool:
        return self.vitals is not None and self.vitals.is_stopped

    def group(self, group_id: str | None) -> Membership | None:
        for side in self.groups:
            if side.id == group_id:
                return side
        return None

    def operation_of(self, wait: Wait) -> Operation | None:
        """The collective in which this wait is."""
        side = self.group(wait.target) if wait.kind is WaitKind.COLLECTIVE else None
        return side and side.at(wait.number)

    def held_since(self, hand_over: str) -> float | None:
        return self.hand_overs.get(hand_over)

    def step(self, serial: int) -> Step | None:
        return next((step for step in reversed(self.steps) if step.serial == serial), None)

    def mark(self, cause: str) -> Mark | None:
        return next((mark for mark in self.marks if mark.cause == cause), None)


class Member(NamedTuple):
    process: Process
    side: Membership

    def has_issued(self, number: int) -> bool:
        """Where nothing is counted: whether it has reached the operation that its peers are in."""
        if self.side.is_counted:
            return self.side.issued >= number
        # A host that waits for its GPU has issued the step's TP collectives.
        observed = self.process.observed
        is_past_them = self.side.name == "tp" and observed is not None and observed.doing == "device"
        return bool(self.side.operations) or is_past_them


@dataclass(frozen=True)
class Deployment:
    name: str
    processes: tuple[Process, ...]
    taken: float
    wall_offset: float = 0.0
    """Add it to a time to get seconds since the epoch."""
    succeeded: bool = False
    """Nothing of it lives here, and another deployment serves in its place or has started since."""
    replaced_by: str | None = None
    """The name given to a later start of it, which began while this one still had the name."""
    is_port_taken: bool = False
    """It has ended, and a server without the probe now listens on its port."""
    retired: tuple[Process, ...] = ()
    """The processes of the replicas that rescue has removed. They are not among `processes`, so no rule sees them."""

    @cached_property
    def run(self) -> str:
        """Tells this start of the deployment from its others."""
        return min(process.identity.order for process in self.local)[1]

    @cached_property
    def shared_run(self) -> str:
        """Tells this start from the others, and is the same on every node. It comes from the largest group's id."""
        local = (*self.local, *(process for process in self.retired if process.origin is None))
        ids = [(-s.size, s.name, s.id) for p in local for s in p.groups if s.id and s.id != ENGINE_GROUP]
        return (min(ids)[2] if ids else self.run)[-12:]

    @cached_property
    def local(self) -> tuple[Process, ...]:
        return tuple(process for process in self.processes if process.origin is None)

    @cached_property
    def core(self) -> tuple[Process, ...]:
        return tuple(process for process in self.processes if process.is_worker or process.is_engine)

    def workers_of(self, engine: Process) -> list[Process]:
        return [p for p in self.core if p.is_worker and p.identity.replica == engine.identity.replica]

    @cached_property
    def by_name(self) -> Mapping[str, Process]:
        return {process.name: process for process in self.processes}

    @cached_property
    def identity(self) -> Identity:
        """A worker's if there is one, as it knows the config as it was finally resolved."""
        return max(self.processes, key=lambda each: (each.is_worker, each.is_engine, not each.origin)).identity

    @cached_property
    def groups(self) -> Mapping[str, tuple[Member, ...]]:
        found: dict[str, list[Member]] = {}
        for process in self.processes:
            for side in process.groups:
                if side.id is not None:
                    found.setdefault(side.id, []).append(Member(process, side))
        return {key: tuple(members) for key, members in found.items()}

    @cached_property
    def channels(self) -> Mapping[str, tuple[tuple[Process, Channel], ...]]:
        found: dict[str, list[tuple[Process, Channel]]] = {}
        for process in self.processes:
            for channel in process.channels:
                found.setdefault(channel.id, []).append((process, channel))
        return {key: tuple(ends) for key, ends in found.items()}

    @cached_property
    def is_alive(self) -> bool:
        """Some process of it lives, on any node."""
        return any(process.alive for process in self.processes)

    @property
    def has_ended_here(self) -> bool:
        return not any(process.alive for process in self.local)

    @cached_property
    def ports(self) -> frozenset[int]:
        """The ports on which its front ends are to serve HTTP."""
        return frozenset(process.identity.port for process in self.processes if process.identity.port)

    @cached_property
    def api_servers(self) -> tuple[Process, ...]:
        return tuple(process for process in self.processes if process.identity.rescue or "accept" in process.hand_overs)

    @cached_property
    def takes_orders(self) -> bool:
        """Whether all of its API servers hold an order of rescue."""
        states = [server.identity.rescue for server in self.api_servers]
        return bool(states) and all(state and state.has_order for state in states)

    @cached_property
    def lost_replicas(self) -> frozenset[int]:
        """Those that rescue has given up for good."""
        return frozenset(
            n for process in self.processes if process.identity.rescue for n in process.identity.rescue.lost
        )

    def without_lost_replicas(self) -> "Deployment":
        """A lost replica stays in sight until it is dead or being killed, so that its evidence can be gathered."""
        retired: list[Process] = []
        for replica in self.lost_replicas:
            own = [process for process in self.core if process.identity.replica == replica]
            if any(mark.by_sidecar for p in own for mark in p.marks) or not any(process.alive for process in own):
                retired += own
        names = {process.name for process in retired}
        kept = tuple(process for process in self.processes if process.name not in names) if names else ()
        return replace(self, processes=kept, retired=tuple(retired)) if retired else self

    @cached_property
    def was_terminated(self) -> bool:
        return any(mark.by_sidecar for process in self.processes for mark in process.marks)

    @cached_property
    def is_starting(self) -> bool:
        unready = any(process.phase not in ("serving", "sleeping") for process in self.core)
        # A node may have nothing but an API server, whose engines run elsewhere.
        return unready or not (self.core or any(process.identity.has_listened for process in self.processes))

    @cached_property
    def has_yet_to_serve(self) -> bool:
        """Its start is not over. That also holds after its ranks are ready, until its engines and API server are."""
        if self.core and self.is_starting:
            return True
        if any(process.real_steps or process.identity.has_listened for process in self.processes):
            return False
        unready = (p.identity.port or (p.identity.has_loop and "admit" not in p.hand_overs) for p in self.processes)
        return not self.core or any(unready)


@dataclass(frozen=True)
class Snapshot:
    deployments: tuple[Deployment, ...]
    taken: float
    wall_offset: float
    problems: tuple[BlindSpot, ...] = ()
    """What could not be read."""
    replaced: tuple[Deployment, ...] = ()
    """The deployments that have been started again, and are no longer reported."""
    nothing_listens: bool = False
    """No deployment is in sight, and vLLM is known not to listen: it has only just been started, or was stopped."""
