"""How processes ended: exceptions with their tracebacks, deaths, and the complaints of gloo and NCCL."""

import math
import re
from dataclasses import dataclass, field

from stallscope.model.diagnosis import Quote
from stallscope.model.snapshot import Frame
from stallscope.probeless.observations import Ending, EndingKind, LoggedOperation, Moment, Observations, ProcessId
from stallscope.probeless.text.stack_dumps import PYTHON_FRAME
from stallscope.probeless.text.wrappers import Line
from stallscope.vllm import frames, log_lines, processes
from stallscope.vllm.frames import operation_kind

_FROM_NCCL = log_lines.LogPattern("ProcessGroupNCCL", "Watchdog caught")
_ERROR = re.compile(r"(?:^|[\s\]:|)>])((?:\w{1,40}\.){0,8}\w{0,60}(?:Error|Exception|Interrupt|Exit))(?::|$)")
_ANY_TIMEOUT = re.compile(r"(?i)time[ds]?[ _-]?out")
_ERROR_OF_CODE = re.compile(r"(?:Type|Attribute|Value|Key|Name|Assertion)Error")
_WATCHDOG = re.compile(
    r"\[Rank (\d{1,6})\] Watchdog caught collective operation timeout: "
    r"WorkNCCL\(SeqNum=(\d{1,15}), OpType=(\w+)(?:, NumelIn=(\d{1,18}))?"
)
_GROUP = re.compile(
    r"\[PG (?:ID \d+ PG GUID )?(\w{1,60})\S{0,60} Rank \d+\] +(?:failure|Timeout|Exception|Process group)"
)
_MISMATCH = log_lines.LogPattern("CollectiveFingerPrint")
_FINGERPRINT = re.compile(
    r"Rank (\d{1,6}) is running collective: CollectiveFingerPrint\(SequenceNumber=(\d{1,15}),? ?OpType=(\w+)"
    r"(?:, TensorShape=\[([\d, ]{0,80})\])?(?:, TensorDtypes=(\w+))?"
)
_SIZED = frozenset({"all_reduce", "all_gather", "reduce_scatter", "broadcast", "gather", "reduce"})
_PATIENCE = 40
_MAX_FRAMES = 256


def issued(number: int, name: str, size: int, dtype: str | None = None) -> LoggedOperation:
    kind = operation_kind(name)
    return LoggedOperation(number, kind, size, dtype) if kind in _SIZED else LoggedOperation(number, kind)


@dataclass
class _Traceback:
    ending: Ending
    frames: list[Frame] = field(default_factory=list)
    patience: int = _PATIENCE


class EndingReader:
    def __init__(self) -> None:
        self._open: dict[ProcessId, _Traceback] = {}

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def read(self, line: Line, at: Moment, quote: Quote, observations: Observations) -> None:
        text, process_id = line.text[:4000], line.process
        self._follow_traceback(text, process_id, quote)
        if log_lines.ENGINE_IS_DEAD.search(text) and not observations.stopped and "raise " not in text:
            observations.has_exited = True
            if not any(each.ending for each in observations.records.values()):  # the engine's own lines are missing
                _end(observations, ProcessId(processes.engine_title(0)), Ending("follows", at, quote))
            return
        if observations.stopped or re.search(r"\braise \w|^Api", f"{process_id.title} {text}", re.IGNORECASE):
            return
        fails_to_start = bool(log_lines.FAILED_START.search(text))
        if (
            fails_to_start
            or log_lines.FAILED_STEP.search(text)
            or (process_id.rank is not None and log_lines.TRACEBACK.search(text))
        ):
            observations.has_exited |= fails_to_start or processes.is_engine(process_id.title)
            if "WorkerProc" in text:
                observations.quoted_config.setdefault("executor", "mp")
            if ending := _end(observations, process_id, Ending("raised", at, quote)):
                self._open[process_id] = _Traceback(ending)
        elif _FROM_NCCL.search(text):
            _watchdog(text, process_id, at, quote, observations)
        elif _MISMATCH.search(text):
            _fingerprints(_FINGERPRINT.findall(text), quote, observations)
        elif log_lines.SIZES_DIFFER.search(text):
            _end(observations, process_id, Ending("sizes_differ", at, quote))
        elif log_lines.TIMEOUT.search(text) or log_lines.RPC_TIMEOUT.search(text):
            _end(observations, process_id, Ending("timed_out", at, quote, _timeout_name(text)))
        elif log_lines.LOST_PEER.search(text) and "gloo" in text:
            _end(observations, process_id, Ending("lost_peer", at, quote))
        elif log_lines.NATIVE_CRASH.search(text):
            _end(observations, process_id, Ending("died", at, quote))
        elif death := log_lines.DEATH.search(text):
            _end(observations, _victim(death.groupdict(), process_id), Ending("died", at, quote))

    def _follow_traceback(self, text: str, process_id: ProcessId, quote: Quote) -> None:
        for each in list(self._open):
            self._open[each].patience -= 1
            if self._open[each].patience < 0:
                del self._open[each]
        # Recent releases print a raw traceback without the process's prefix.
        trace = self._open.get(process_id) or (
            next(reversed(self._open.values()), None) if process_id == ProcessId() else None
        )
        if trace is None:
            return
        ending = trace.ending
        if frame := PYTHON_FRAME.search(text):
            if ending.error is None and len(trace.frames) < _MAX_FRAMES:  # of chained exceptions, the first
                trace.frames.append(Frame(frame[3], frame[1], int(frame[2])))
                ending.stack = tuple(trace.frames[::-1])
                # Should the error's name be cut off, the frames of a wait say that it came of another process.
                is_waiting = frames.of([ending.stack[:16]]).doing in ("awaits_reply", "collective", "transfer")
                ending.kind = "follows" if is_waiting else "raised"
        elif (error := _ERROR.search(text)) and not re.search(r"\b(raise|except) ", text[: error.end()]):
            kind = _kind_of_error(text[error.start() :])
            if ending.error is None or (ending.kind == "follows" and kind == "timed_out"):
                ending.kind, ending.quote = kind, quote
                ending.error = _timeout_name(text) if kind == "timed_out" else error[1].rpartition(".")[2]
        else:
            return
        trace.patience = _PATIENCE + 8 * len(self._open)


def _fingerprints(prints: list[tuple[str, ...]], quote: Quote, observations: Observations) -> None:
    for rank, number, name, shape, dtype in prints:
        size, record = math.prod(map(int, re.findall(r"\d+", shape))), observations.record(ProcessId(rank=int(rank)))
        record.operations.setdefault("default", {})[int(number)] = issued(int(number), name, size, dtype or None)
        record.quotes = [quote]


def _kind_of_error(text: str) -> EndingKind:
    if log_lines.SIZES_DIFFER.search(text):
        return "sizes_differ"
    if log_lines.TIMEOUT.search(text) or log_lines.RPC_TIMEOUT.search(text):
        return "timed_out"
    if log_lines.LOST_PEER.search(text):
        return "lost_peer"
    if log_lines.FOLLOWS.search(text):
        return "follows"
    return "timed_out" if _ANY_TIMEOUT.search(text) and not _ERROR_OF_CODE.search(text) else "raised"


def _timeout_name(text: str) -> str:
    return (
        "rendezvous"
        if log_lines.RENDEZVOUS.search(text)
        else "RPC"
        if log_lines.RPC_TIMEOUT.search(text)
        else "timeout"
    )


def _end(observations: Observations, process_id: ProcessId, ending: Ending) -> Ending | None:
    """Only a process's first ending counts."""
    record = observations.record(process_id)
    if record.ending is None:
        record.ending = ending
        observations.held.add(process_id)
        return ending
    return None


def _victim(named: dict[str, str], speaker: ProcessId) -> ProcessId:
    if "local" in named:
        return ProcessId(processes.worker_title(speaker.title, named["local"]))
    pid, rank = (int(named[key]) if key in named else None for key in ("pid", "rank"))
    return ProcessId(named.get("title", ""), pid, rank=rank)


def _watchdog(text: str, process_id: ProcessId, at: Moment, quote: Quote, observations: Observations) -> None:
    """The counters in a `dump signal` line are the default group's, and so are not read."""
    if found := _WATCHDOG.search(text):
        position, number = int(found[1]), int(found[2])
        process_id = process_id._replace(rank=position) if process_id.rank is None else process_id
        record = observations.record(process_id)
        if not any(number in operations for operations in record.operations.values()):
            # Until a line names the group, the first rank of a block of neighbours stands for it.
            guess = f"?{(process_id.rank or 0) - position}"
            record.operations.setdefault(guess, {})[number] = issued(number, found[3], int(found[4] or 0))
            record.quotes = [*record.quotes[:1], quote]
        _end(observations, process_id, Ending("timed_out", at, quote, "watchdog"))
    elif "terminated with exception" in text and (error := re.search(r"exception: (\w+ error)", text)):
        _end(observations, process_id, Ending("raised", at, quote, error[1]))
    if named := _GROUP.search(text):
        operations = observations.record(process_id).operations
        for guess in [group for group in operations if group.startswith("?")]:
            name = named[1] if "GUID" in named[0] else f"{named[1]} of rank {guess[1:]}"
            operations.setdefault(name, {}).update(operations.pop(guess))
