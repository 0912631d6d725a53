"""How processes ended: exceptions with their tracebacks, deaths, and the complaints of gloo and NCCL."""

import re
from dataclasses import dataclass, field

from stallscope.model.diagnosis import Quote
from stallscope.model.snapshot import Frame
from stallscope.model.testimony import Ending, Issued, Moment, Testimony, Who
from stallscope.sources.text.stack_dumps import PYTHON_FRAME
from stallscope.sources.text.wrappers import Line

_OPENERS = (
    "WorkerProc hit an exception",
    "WorkerProc failed to start",
    "EngineCore encountered a fatal",
    "EngineCore failed to start",
    "Exception in worker",
    "Error executing method",
    "]: Traceback",
)
TRIGGERS = (
    *_OPENERS,
    " died",
    "xitcode",
    "ProcessGroupNCCL",
    "op.preamble",
    "CollectiveFingerPrint",
    "imed out",
    " by peer",
    "Fatal Python error",
)

_ERROR = re.compile(r"(?:^|[\s\]:|)>])((?:\w{1,40}\.){0,8}\w{0,60}(?:Error|Exception|Interrupt|Exit))(?::|$)")
_TIMEOUT = re.compile(
    r"RPC call to \w+ timed out|Engine iteration timed out|Timed out (?:waiting|after) \S|client socket has timed out"
)
_RENDEZVOUS = re.compile(r"waiting for clients|client socket has timed out|engine core processes to start")
_LOST_PEER = re.compile(r"Connection (?:closed|reset) by peer|remote process exited|Broken pipe")
_FOLLOWS = re.compile(
    r"RuntimeError: cancelled|TimeoutError|Worker failed with error|EngineDeadError|Executor failed|"
    r"initialization failed|KeyboardInterrupt|SystemExit|worker died"
)
_DEATHS = (
    re.compile(r"Worker proc VllmWorker-(?P<local>\d{1,6}) died unexpectedly"),
    re.compile(r"Engine core proc (?P<title>\w+) died unexpectedly"),
    re.compile(r"Worker (?P<title>\w+) pid (?P<pid>\d{1,9}) died, exit code: (?!-15\b|0\b)"),
    re.compile(r"RayWorkerProc rank=\[(?P<rank>\d{1,6})"),
    re.compile(r"failed \(exitcode: -(?!15\b)\d+\) local_rank: (?P<rank>\d{1,6})"),
)
_WATCHDOG = re.compile(
    r"\[Rank (\d{1,6})\] Watchdog caught collective operation timeout: "
    r"WorkNCCL\(SeqNum=(\d{1,15}), OpType=(\w+)(?:, NumelIn=(\d{1,18}))?"
)
_GROUP = re.compile(
    r"\[PG (?:ID \d+ PG GUID )?(\w{1,60})\S{0,60} Rank \d+\] +(?:failure|Timeout|Exception|Process group)"
)
_FINGERPRINT = re.compile(
    r"Rank (\d{1,6}) is running collective: CollectiveFingerPrint\(SequenceNumber=(\d{1,15}),? ?OpType=(\w+)"
    r"(?:, TensorShape=\[([\d, ]{0,80})\])?(?:, TensorDtypes=(\w+))?"
)
_SIZED = frozenset({"all_reduce", "all_gather", "reduce_scatter", "broadcast", "gather", "reduce"})
_PATIENCE = 40
_MAX_FRAMES = 256


def operation_kind(name: str) -> str:
    """`_ALLGATHER_BASE` and `nccl:all_gather_into_tensor_coalesced` are both `all_gather`."""
    bare = name.rpartition(":")[2].lower().replace("_", "")
    kinds = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
    return (
        "barrier" if "barrier" in bare else next((k for k in kinds if bare.startswith(k.replace("_", ""))), bare[:40])
    )


def issued(number: int, name: str, size: int, dtype: str | None = None) -> Issued:
    kind = operation_kind(name)
    return Issued(number, kind, size, dtype) if kind in _SIZED else Issued(number, kind)


@dataclass
class _Traceback:
    ending: Ending
    frames: list[Frame] = field(default_factory=list)
    patience: int = _PATIENCE


class EndingReader:
    def __init__(self) -> None:
        self._open: dict[Who, _Traceback] = {}

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def read(self, line: Line, at: Moment, quote: Quote, testimony: Testimony) -> None:
        text, who = line.text[:4000], line.who
        self._follow_traceback(text, who, quote)
        if testimony.stopped or re.search(r"\braise \w|^Api", f"{who.title} {text}", re.IGNORECASE):
            return
        if any(opener in text for opener in _OPENERS) and (who.rank is not None or "]: Traceback" not in text):
            if ending := _end(testimony, who, Ending("raised", at, quote)):
                self._open[who] = _Traceback(ending)
        elif "ProcessGroupNCCL" in text or "Watchdog caught" in text:
            _watchdog(text, who, at, quote, testimony)
        elif prints := _FINGERPRINT.findall(text):
            for rank, number, name, shape, dtype in prints:
                size = 1
                for extent in re.findall(r"\d+", shape):
                    size *= int(extent)
                sighting = testimony.of(Who(rank=int(rank)))
                sighting.operations.setdefault("default", {})[int(number)] = issued(
                    int(number), name, size, dtype or None
                )
                sighting.quotes = [quote]
        elif "op.preamble.length" in text:
            _end(testimony, who, Ending("sizes_differ", at, quote))
        elif _TIMEOUT.search(text):
            _end(testimony, who, Ending("timed_out", at, quote, _timeout_name(text)))
        elif _LOST_PEER.search(text) and "gloo" in text:
            _end(testimony, who, Ending("lost_peer", at, quote))
        elif "Fatal Python error" in text:
            _end(testimony, who, Ending("died", at, quote))
        elif death := next(filter(None, (each.search(text) for each in _DEATHS)), None):
            _end(testimony, _victim(death.groupdict(), who), Ending("died", at, quote))

    def _follow_traceback(self, text: str, who: Who, quote: Quote) -> None:
        for each in list(self._open):
            self._open[each].patience -= 1
            if self._open[each].patience < 0:
                del self._open[each]
        # Lately a raw traceback has no prefix.
        trace = self._open.get(who) or (next(reversed(self._open.values()), None) if who == Who() else None)
        if trace is None:
            return
        ending = trace.ending
        if frame := PYTHON_FRAME.search(text):
            if ending.error is None and len(trace.frames) < _MAX_FRAMES:  # of chained exceptions, the first
                trace.frames.append(Frame(frame[3], frame[1], int(frame[2])))
                ending.stack = tuple(trace.frames[::-1])
        elif (error := _ERROR.search(text)) and not re.search(r"\b(raise|except) ", text[: error.end()]):
            kind = _kind_of_error(text)
            if ending.error is None or (ending.kind == "follows" and kind == "timed_out"):
                ending.kind, ending.quote = kind, quote  # type: ignore[assignment]
                ending.error = _timeout_name(text) if kind == "timed_out" else error[1].rpartition(".")[2]
        else:
            return
        trace.patience = _PATIENCE + 8 * len(self._open)


def _kind_of_error(text: str) -> str:
    if "op.preamble.length" in text:
        return "sizes_differ"
    kinds = (("timed_out", _TIMEOUT), ("lost_peer", _LOST_PEER), ("follows", _FOLLOWS))
    return next((kind for kind, words in kinds if words.search(text)), "raised")


def _timeout_name(text: str) -> str:
    return "rendezvous" if _RENDEZVOUS.search(text) else "RPC" if "RPC call" in text else "timeout"


def _end(testimony: Testimony, who: Who, ending: Ending) -> Ending | None:
    """Only a process's first ending counts."""
    sighting = testimony.of(who)
    if sighting.ending is None:
        sighting.ending = ending
        return ending
    return None


def _victim(named: dict[str, str], speaker: Who) -> Who:
    if "local" in named:
        replica = re.search(r"\d+$", speaker.title)
        return Who(f"VllmWorker_DP{replica[0] if replica else 0} rank={named['local']}")
    pid, rank = (int(named[key]) if key in named else None for key in ("pid", "rank"))
    return Who(named.get("title", ""), pid, rank=rank)


def _watchdog(text: str, who: Who, at: Moment, quote: Quote, testimony: Testimony) -> None:
    """The counters in a `dump signal` line are the default group's, and so are not read."""
    if found := _WATCHDOG.search(text):
        position, number = int(found[1]), int(found[2])
        who = who._replace(rank=position) if who.rank is None else who
        sighting = testimony.of(who)
        if not any(number in operations for operations in sighting.operations.values()):
            # Until a line names the group, the first rank of a block of neighbours stands for it.
            guess = f"?{(who.rank or 0) - position}"
            sighting.operations.setdefault(guess, {})[number] = issued(number, found[3], int(found[4] or 0))
            sighting.quotes = [*sighting.quotes[:1], quote]
        _end(testimony, who, Ending("timed_out", at, quote, "watchdog"))
    elif "terminated with exception" in text and (error := re.search(r"exception: (\w+ error)", text)):
        _end(testimony, who, Ending("raised", at, quote, error[1]))
    if named := _GROUP.search(text):
        operations = testimony.of(who).operations
        for guess in [group for group in operations if group.startswith("?")]:
            name = named[1] if "GUID" in named[0] else f"{named[1]} of rank {guess[1:]}"
            operations.setdefault(name, {}).update(operations.pop(guess))
