"""What logs, dumps and samples say of a vLLM that had no probe. Readers fill it in as they go."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from stallscope.model.blind_spots import BlindSpot, Unseen
from stallscope.model.diagnosis import Quote
from stallscope.model.finding import Confidence, Status, Verdict
from stallscope.model.snapshot import Stack, Vitals
from stallscope.vllm import frames

MAX_PROCESSES = 4096
MAX_SAMPLES = 512
DAY = 24 * 3600

EndingKind = Literal["raised", "died", "lost_peer", "timed_out", "sizes_differ", "follows"]
"""All but the first two are what happens to a process because of another."""
StartUpStep = Literal["placement", "rendezvous", "nccl", "warm_up", "other"]


class ProcessId(NamedTuple):
    """A process, by whatever its lines or its dump call it."""

    title: str = ""
    pid: int | None = None
    host: str = ""
    rank: int | None = None


class Moment(NamedTuple):
    """Logs have no year and no zone, so only differences mean anything."""

    seconds: float
    position: int
    is_timed: bool = False
    """If not, `seconds` is the time of the nearest line before it."""


class Notice(NamedTuple):
    """A process's line that it has waited for so many more seconds on a queue."""

    at: Moment
    quote: Quote
    seconds: int
    is_v0: bool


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
    """The lines of its latest stack and of its operations."""
    notices: list[Notice] = field(default_factory=list)
    """The first and the last notice of its current wait."""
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

    @property
    def waited_seconds(self) -> float:
        notices = self.notices
        return notices[-1].at.seconds - notices[0].at.seconds + notices[0].seconds if notices else 0.0

    def add(self, other: "ProcessRecord") -> None:
        self.samples = [*self.samples, *other.samples][-MAX_SAMPLES:]
        self.quotes = [*self.quotes, *other.quotes][-4:]
        notices = sorted([*self.notices, *other.notices], key=lambda notice: notice.at)
        self.notices = notices[:1] + notices[1:][-1:]
        endings = [ending for ending in (self.ending, other.ending) if ending]
        if any(ending.kind == "sizes_differ" for ending in endings):  # gloo's line has no prefix, and is the cause
            endings = [ending for ending in endings if ending.kind != "follows"]
        # Its own last words say more than the line in which its parent notes its death.
        self.ending = min(endings, key=lambda ending: (ending.kind == "died", ending.at), default=None)
        if self.ending and not self.ending.stack:
            self.ending.stack = next((ending.stack for ending in endings if ending.stack), ())
        for group, operations in other.operations.items():
            self.operations.setdefault(group, {}).update(operations)
        self.scheduler_output = other.scheduler_output or self.scheduler_output
        self.vitals = other.vitals or self.vitals


class Statistics(NamedTuple):
    """One line of an engine's statistics, or one scrape of its metrics."""

    at: Moment
    quote: Quote
    has_tokens: bool
    running: int
    waiting: int
    remote_kv: int = 0
    kv_usage: float = 0.0

    @property
    def requests(self) -> int:
        return self.running + self.waiting


@dataclass
class Throughput:
    """An engine's last statistics, and the first of those since which it has had requests and made no progress."""

    first: Statistics
    last: Statistics
    silent_seconds: float = 0.0
    """For how long requests were taken after `last`, without the later statistics that any token would bring."""

    @property
    def is_starved(self) -> bool:
        return bool(self.last.requests) and not self.last.has_tokens

    @property
    def starved_seconds(self) -> float:
        return self.last.at.seconds - self.first.at.seconds + self.silent_seconds

    def add(self, latest: Statistics) -> None:
        # A prompt's tokens are counted when its prefill ends. Until then, only its share of the KV cache grows.
        is_prefilling = latest.running and latest.kv_usage > self.first.kv_usage
        if latest.has_tokens or is_prefilling or not self.is_starved:
            self.first = self.last = latest
        elif latest.requests:  # if there are none, their clients gave up, which is no recovery
            self.last = latest


@dataclass
class Scrape:
    """One engine's samples in one scrape of vLLM's metrics."""

    engine: int
    time_of_day: float | None
    quote: Quote
    values: dict[str, float] = field(default_factory=dict)
    """By the name of the metric, without `vllm:`."""

    @property
    def tokens(self) -> float | None:
        counters = [value for name, value in self.values.items() if name.endswith("_tokens_total")]
        return sum(counters) if counters else None

    def statistics(self, seconds: float) -> Statistics:
        running, waiting = (int(self.values.get(f"num_requests_{state}", 0)) for state in ("running", "waiting"))
        usage = max((value for name, value in self.values.items() if name.endswith("_usage_perc")), default=0.0)
        return Statistics(Moment(seconds, 0), self.quote, False, running, waiting, kv_usage=usage)


class StartUpWait(NamedTuple):
    """By the log's own clock, a start has made no progress for so long."""

    step: StartUpStep
    seconds: float
    quote: Quote


@dataclass
class LoggedIncident:
    """A finding that stallscope itself wrote into the log."""

    quote: Quote
    deployment: str
    verdict: Verdict | None
    confidence: Confidence
    status: Status = Status.HUNG
    culprits: tuple[str, ...] = ()
    known_bug: str | None = None
    summary: str = ""


@dataclass
class Observations:
    """What is known of one start of one deployment."""

    records: dict[ProcessId, ProcessRecord] = field(default_factory=dict)
    notes: list[BlindSpot] = field(default_factory=list)
    has_gaps: bool = False
    """Lines or samples are known to be missing."""
    lacks_processes: bool = False
    """There were more than MAX_PROCESSES."""
    is_partly_read: bool = False
    """A note says what could not be read. It may be what shows a fault."""

    # What it is
    name: str | None = None
    version: str | None = None
    config: dict[str, bool | int | str] = field(default_factory=dict)
    quoted_version: str | None = None
    quoted_config: dict[str, bool | int | str] = field(default_factory=dict)
    """What the text around the log says. The log's own word goes first."""
    other_engine: str | None = None

    # How far it got
    has_start: bool = False
    """The log reaches back to the start, so that a rank's silence means something."""
    latest: Quote | None = None
    """The last line that shows progress in start-up."""
    progress_at: float | None = None
    """The time of that line."""
    start_up_wait: StartUpWait | None = None
    has_failed_to_start: bool = False
    is_initialised: bool = False
    """An engine has ended its start-up."""
    has_served: bool = False
    is_asleep: bool = False
    has_exited: bool = False

    # How it was doing at the end
    throughput: dict[int, Throughput] = field(default_factory=dict)
    """By engine."""
    scrapes: list[Scrape] = field(default_factory=list)
    good_sign: Quote | None = None
    """The last line that shows tokens, an idle engine, or a finished batch."""
    came_up: Quote | None = None
    """The line that shows a server's start-up to have ended."""
    has_own_lines: bool = False
    """Some lines are vLLM's. Standard error alone has only uvicorn's, which look the same in a hang."""
    unconfirmed: Quote | None = None
    """A line after which more tokens or statistics were due, and did not come."""
    error: Quote | None = None
    """An error that no line explains, and that no sign of work follows."""
    incident: LoggedIncident | None = None

    # When the stacks were taken
    dumped_at: float | None = None
    """The seconds of the day that a `date` beside the dumps gave."""
    told_seconds: float = 0.0
    """The longest wait that the prose around the dumps tells of."""
    sampled_seconds: float | None = None
    """For how long a live process was sampled, closely enough to see every step."""
    pids_follow_ranks: bool = True

    def record(self, process: ProcessId) -> ProcessRecord:
        if process not in self.records and len(self.records) >= MAX_PROCESSES:
            self.lacks_processes = True
            return ProcessRecord()
        return self.records.setdefault(process, ProcessRecord())

    @property
    def is_troubled(self) -> bool:
        """Whether this start says more of a fault than a later one that shows none."""
        return bool(
            self.incident
            or self.has_exited
            or self.unconfirmed
            or self.scrapes
            or (self.start_up_wait and self.start_up_wait.step != "other" and self.start_up_wait.seconds >= 180)
            or any(throughput.is_starved for throughput in self.throughput.values())
            or any(r.ending or r.notices or r.samples or r.operations for r in self.records.values())
        )


def merged(parts: Iterable[Observations]) -> Observations:
    """Trouble in one file counts, whatever the others show."""
    whole = Observations()
    for part in parts:
        for process, record in part.records.items():
            whole.record(process).add(record)
        for engine, throughput in part.throughput.items():
            known = whole.throughput.get(engine, throughput)
            whole.throughput[engine] = max(
                throughput, known, key=lambda t: (t.is_starved, t.starved_seconds, t.last.at)
            )
        whole.config, whole.quoted_config = (
            {**part.config, **whole.config},
            {**part.quoted_config, **whole.quoted_config},
        )
        whole.notes, whole.scrapes = [*whole.notes, *part.notes], [*whole.scrapes, *part.scrapes]
        for name in vars(whole).keys() - {"records", "throughput", "config", "quoted_config", "notes", "scrapes"}:
            setattr(whole, name, getattr(whole, name) or getattr(part, name))
    whole.config, whole.version = {**whole.quoted_config, **whole.config}, whole.version or whole.quoted_version
    if whole.lacks_processes:
        whole.is_partly_read = True
        text = (
            f"The input names more than {MAX_PROCESSES} processes, and the rest were not read. Give one start of one "
        )
        whole.notes.append(Unseen.INPUT_LEFT_OUT.says(text + "deployment."))
    return whole
