"""What logs, dumps and samples say of a vLLM that had no probe. Readers fill it in as they go."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from stallscope.model.blind_spots import BlindSpot
from stallscope.model.diagnosis import Quote
from stallscope.model.snapshot import Stack, Vitals
from stallscope.vllm import frames

MAX_PROCESSES = 4096
MAX_SAMPLES = 512
DAY = 24 * 3600

EndingKind = Literal["raised", "died", "lost_peer", "timed_out", "sizes_differ", "follows"]
"""All but the first two are what happens to a process because of another."""


class ProcessId(NamedTuple):
    """A process, by whatever its lines or its dump call it."""

    title: str = ""
    pid: int | None = None
    host: str = ""
    rank: int | None = None


class Moment(NamedTuple):
    """Logs have no year and no zone, so only differences mean anything."""

    seconds: float
    line: int


@dataclass
class Ending:
    """An exception, a death or a timeout."""

    kind: EndingKind
    at: Moment
    quote: Quote
    error: str | None = None
    stack: Stack = ()


class LoggedOperation(NamedTuple):
    """An operation that NCCL's watchdog or the Flight Recorder gave with its number."""

    number: int
    kind: str
    size: int = 0
    dtype: str | None = None
    is_pending: bool = True
    site: Stack = ()


@dataclass
class ProcessRecord:
    """All that was observed of one process."""

    samples: list[list[Stack]] = field(default_factory=list)
    """Each is the threads of one dump, the main thread first."""
    quotes: list[Quote] = field(default_factory=list)
    """For its latest stack and its operations."""
    notices: list[tuple[Moment, Quote]] = field(default_factory=list)
    """The first and the last time that it said it had waited a minute on a queue."""
    ending: Ending | None = None
    operations: dict[str, dict[int, LoggedOperation]] = field(default_factory=dict)
    """By group and number. A group whose name begins with `?` is only a guess."""
    scheduler_output: dict[str, Any] | None = None
    vitals: Vitals | None = None
    """Its `last_work` is 0 if it showed no sign of work while it was sampled."""

    @property
    def stack(self) -> Stack:
        """That of its last dump, or else of its traceback."""
        return frames.main_thread(self.samples[-1]) if self.samples else self.ending.stack if self.ending else ()

    def add(self, other: "ProcessRecord") -> None:
        self.samples = [*self.samples, *other.samples][-MAX_SAMPLES:]
        self.quotes = [*self.quotes, *other.quotes][-4:]
        notices = sorted([*self.notices, *other.notices], key=lambda notice: notice[0])
        self.notices = notices[:1] + notices[1:][-1:]
        endings = [each for each in (self.ending, other.ending) if each]
        # Its own last words say more than the line in which its parent notes its death.
        self.ending = min(endings, key=lambda ending: (ending.kind == "died", ending.at), default=None)
        if self.ending and not self.ending.stack:
            self.ending.stack = next((each.stack for each in endings if each.stack), ())
        for group, operations in other.operations.items():
            self.operations.setdefault(group, {}).update(operations)
        self.scheduler_output = other.scheduler_output or self.scheduler_output
        self.vitals = other.vitals or self.vitals


class Throughput(NamedTuple):
    """One line of an engine's statistics."""

    at: Moment
    quote: Quote
    tokens: bool
    running: int
    waiting: int
    remote_kv: int
    stamp: float | None = None
    """As `Line.stamp`."""


class Request(NamedTuple):
    """One line of the access log."""

    stamp: float | None
    status: int
    quote: Quote


@dataclass
class Observations:
    """Of one start of one deployment."""

    records: dict[ProcessId, ProcessRecord] = field(default_factory=dict)
    config: dict[str, bool | int | str] = field(default_factory=dict)
    version: str | None = None
    name: str | None = None
    throughput: dict[int, tuple[Throughput, Throughput]] = field(default_factory=dict)
    """By engine: the line since which it has had requests and no token, and its last line."""
    ready: Quote | None = None
    stopped: Moment | None = None
    is_asleep: bool = False
    has_start: bool = False
    """The log reaches back to the start, so that a rank's silence means something."""
    has_gaps: bool = False
    sampled_seconds: float | None = None
    """For how long a live process was sampled, closely enough to see every step."""
    notes: list[BlindSpot] = field(default_factory=list)
    pids_follow_ranks: bool = True
    quoted_config: dict[str, bool | int | str] = field(default_factory=dict)
    """What the text around the log says. The log's own word goes first."""
    quoted_version: str | None = None
    has_served: bool = False
    has_exited: bool = False
    other_engine: str | None = None
    requests: list[Request] = field(default_factory=list)
    """The first and the last answer since the last statistics."""
    nccl_started: float | None = None
    dumped_at: float | None = None
    """The seconds of the day that a `date` beside the dumps gave."""
    held: set[ProcessId] = field(default_factory=set)
    """While a log is read: those with a notice or an ending, which later tokens may clear."""
    latest: Quote | None = None
    """The last line that says how far it has got."""

    def record(self, process_id: ProcessId) -> ProcessRecord:
        if process_id not in self.records and len(self.records) >= MAX_PROCESSES:
            return ProcessRecord()
        return self.records.setdefault(process_id, ProcessRecord())

    def silent_seconds(self, last: Throughput) -> float:
        """For how long requests were taken after these statistics, with none of the later ones that a token brings."""
        stamps = [each.stamp for each in self.requests if each.stamp is not None]
        if last.stamp is None or last.tokens or not last.running + last.waiting or len(stamps) < 2:
            return 0.0
        first, latest = ((each - last.stamp) % DAY for each in stamps)
        return latest if latest < DAY - 3600 and latest - first >= 60 else 0.0

    @property
    def is_troubled(self) -> bool:
        starves = any(first is not last or self.silent_seconds(last) for first, last in self.throughput.values())
        return starves or any(s.ending or s.notices or s.samples or s.operations for s in self.records.values())


def merged(parts: Iterable[Observations]) -> Observations:
    whole = Observations()
    for part in parts:
        for process_id, record in part.records.items():
            whole.record(process_id).add(record)
        whole.config = {**part.config, **whole.config}
        whole.throughput.update(part.throughput)
        whole.version, whole.name = whole.version or part.version, whole.name or part.name
        whole.ready, whole.stopped = whole.ready or part.ready, whole.stopped or part.stopped
        whole.is_asleep |= part.is_asleep
        whole.has_start |= part.has_start
        whole.has_gaps |= part.has_gaps
        whole.notes += part.notes
        whole.quoted_config = {**part.quoted_config, **whole.quoted_config}
        for name in (
            "quoted_version",
            "has_served",
            "has_exited",
            "other_engine",
            "nccl_started",
            "dumped_at",
            "latest",
        ):
            setattr(whole, name, getattr(whole, name) or getattr(part, name))
        whole.requests = part.requests if part.throughput else whole.requests or part.requests
    whole.config, whole.version = {**whole.quoted_config, **whole.config}, whole.version or whole.quoted_version
    return whole
