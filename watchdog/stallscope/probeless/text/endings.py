"""Reads how processes ended: stops, exceptions with their tracebacks, deaths, and the errors of gloo and NCCL."""

import math
import re
from dataclasses import dataclass, field
from typing import Literal

from stallscope.model.diagnosis import Quote
from stallscope.model.snapshot import Frame
from stallscope.probeless.observations import (
    MAX_PROCESSES,
    Ending,
    EndingKind,
    LoggedOperation,
    Moment,
    Observations,
    ProcessId,
)
from stallscope.probeless.text.stack_dumps import PYTHON_FRAME
from stallscope.probeless.text.timeline import Timeline
from stallscope.probeless.text.wrappers import Line
from stallscope.vllm import frames, log_lines, processes
from stallscope.vllm.frames import operation_kind

_FROM_NCCL = log_lines.LogPattern("ProcessGroupNCCL", "Watchdog caught")
_ERROR = re.compile(r"(?:^|[\s\]:|)>])((?:\w{1,40}\.){0,8}\w{0,60}(?:Error|Exception|Interrupt|Exit))(?::|$)")
_ANY_TIMEOUT = re.compile(r"(?i)time[ds]?[ _-]?out")
_ERROR_OF_CODE = re.compile(r"(?:Type|Attribute|Value|Key|Name|Assertion)Error")
_WATCHDOG = re.compile(
    r"\[Rank (\d{1,6})\] Watchdog caught collective operation timeout: "
    r"WorkNCCL\(SeqNum=(\d{1,15}), OpType=(\w+)(?:, NumelIn=(\d{1,18}))?(?:, NumelOut=(\d{1,18}))?"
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
_OPENS_WITH_ERROR = re.compile(r"\.py:\d+\] +(?:\w{1,40}\.){0,8}\w{0,60}(?:Error|Exception)(?::|$)")
_SOURCE = re.compile(r"\b(?:raise|except) [\w.]*[A-Z]|logger\.\w+\(")
_IN_A_CHAIN = re.compile(r"\]$|above exception")
_ERROR_LEVELS = ("ERROR", "CRITICAL")
_ENDINGS_OF_A_STOP = ("died", "follows", "lost_peer")
_PATIENCE = 40
_MAX_FRAMES = 256


def issued(number: int, name: str, size: int, dtype: str | None = None) -> LoggedOperation:
    kind = operation_kind(name)
    return LoggedOperation(number, kind, size, dtype) if kind in _SIZED else LoggedOperation(number, kind)


@dataclass
class _Traceback:
    ending: Ending
    until: int
    """The position in the log beyond which no more of its lines are expected."""
    frames: list[Frame] = field(default_factory=list)


class EndingReader:
    def __init__(self, run: Observations, log: Timeline) -> None:
        self._run, self._is_ordered, self._scattered = run, log.is_ordered, log.scattered
        self.is_a_server = self.is_in_a_batch = False
        self._stop: Literal["signal", "engine", "weak"] | None = None
        self._open: dict[ProcessId, _Traceback] = {}
        self._ended: set[ProcessId] = set()
        self._error_at = 0.0
        self._exit: Ending | None = None
        self._lone_death: Quote | None = None
        self._previous: dict[ProcessId, Line] = {}
        self._harmless_at: dict[ProcessId, float] = {}
        self._has_logged: set[ProcessId] = set()
        self._is_in_request_error = False

    @property
    def is_stopped(self) -> bool:
        return self._stop is not None

    def read(self, line: Line, at: Moment) -> None:
        line = line._replace(text=line.text[:4000])
        self.is_a_server |= processes.is_front_end(line.process.title)
        if not self._read_stop(line, at):
            if self._stop is None:
                self._read_failure(line, at)
            else:
                self._read_after_stop(line, at)
            self._follow_traceback(line, at)
        if line.level:
            self._previous[line.process] = line
            if line.level not in _ERROR_LEVELS:
                self._has_logged.add(line.process)

    def finish(self, last_time: float) -> None:
        run = self._run
        for process, traceback in self._open.items():
            # Its error is cut off. If the log ends there too, the missing lines may well show a wait.
            ending = traceback.ending
            is_own = (
                processes.is_worker(process.title) or process.rank is not None or "worker" in frames.roles(ending.stack)
            )
            if (
                ending.error is None
                and is_own
                and last_time > ending.at.seconds + 1
                and not frames.is_wait(ending.stack)
            ):
                ending.kind = "raised"
        for process in self._ended:
            own = run.record(process).ending
            if own and own.kind in ("raised", "died") and own.at.seconds in self._scattered:
                own.kind = "follows"  # nothing shows that it failed first
        run.has_exited, run.error = self._exit is not None, run.error or self._lone_death
        if self._exit and not self._ended:
            run.error = self._exit.quote

    def note_error(self, line: Line, at: Moment) -> None:
        if self._stop is None:
            self._run.error, self._error_at = self._run.error or line.quote, at.seconds

    def forget_error(self, before: float) -> None:
        if self._error_at < before:
            self._run.error = None

    def forget_endings(self, before: float, replica: int) -> None:
        """That replica has made tokens since. So a `Shutting down` that no signal explains was not vLLM's either."""
        self._stop = None if self._stop == "weak" else self._stop
        for process in list(self._ended):
            ending = self._run.record(process).ending
            if ending and ending.at.seconds < before and processes.index(process.title, "DP") in (None, replica):
                self._forget(process)

    def _forget(self, process: ProcessId) -> None:
        self._run.record(process).ending = None
        self._ended.remove(process)
        self._exit = self._exit if self._ended else None

    def _read_stop(self, line: Line, at: Moment) -> bool:
        """What follows a stop is its result, if the order of the lines is known."""
        text = line.text
        if log_lines.SIGNAL_STOP.search(text):
            self._stop, self._lone_death = "signal", None
            # Ctrl-C reaches every process at once, and the API server need not be the first to say so.
            for process in list(self._ended):
                ending = self._run.record(process).ending
                if ending and ending.kind in _ENDINGS_OF_A_STOP and at.is_timed and at.seconds - ending.at.seconds <= 1:
                    self._forget(process)
            if at.is_timed and not self._ended and at.seconds - self._error_at <= 1:
                self._run.error = self._exit = None
        elif log_lines.ENGINE_STOP.search(text):
            self._stop = self._stop or "engine"
        elif log_lines.OTHER_STOP.search(text) and (line.level == "INFO" or "Shutting" not in text):
            self._stop = self._stop or ("weak" if self._is_ordered else None)
        else:
            return False
        return True

    def _read_after_stop(self, line: Line, at: Moment) -> None:
        """A timeout takes minutes, so its wait began before the stop."""
        if "Watchdog caught" in line.text:
            self._watchdog(line, at)
        elif log_lines.RPC_TIMEOUT.search(line.text) and not _SOURCE.search(line.text):
            self._end(line.process, Ending("timed_out", at, line.quote, "RPC"))
        elif self._stop == "engine" and self.is_a_server and log_lines.ENGINE_DEATH.search(line.text):
            self._lone_death = line.quote

    def _read_failure(self, line: Line, at: Moment) -> None:
        text, process = line.text, line.process
        if _SOURCE.search(text):
            return
        if found := log_lines.ENGINE_DEATH.search(text):
            self._engine_died(found, line, at)
        elif found := log_lines.WORKER_DEATH.search(text):
            # gloo aborts the rank that gets a message of another size, and says so in the line before this one.
            is_abort = found.groupdict().get("code") == "-6" and not self._previous and not self._run.has_served
            self._end(
                _victim(found.groupdict(), process), Ending("died", at, line.quote, "abort" if is_abort else None)
            )
        elif log_lines.ENGINE_IS_DEAD.search(text) or log_lines.EXIT.search(text):
            self._exit, self._error_at = self._exit or Ending("follows", at, line.quote), at.seconds
        elif log_lines.SIZES_DIFFER.search(text) and processes.is_front_end(process.title):  # glued to another's line
            self._end(ProcessId(), Ending("sizes_differ", at, line.quote))
        elif not self._is_of_a_request(line):
            self._read_own_failure(line, at)

    def _engine_died(self, found: re.Match[str], line: Line, at: Moment) -> None:
        if not (self.is_a_server or self.is_in_a_batch):  # a script logs this whenever it exits without a shutdown
            if self._run.good_sign is None:
                self.note_error(line, at)
            return
        self._exit = self._exit or Ending("follows", at, line.quote)
        title = found.groupdict().get("title") or processes.engine_title(0) * (self._run.config.get("dp", 1) == 1)
        if processes.is_engine(title):
            self._end(ProcessId(title), Ending("died", at, line.quote))

    def _is_of_a_request(self, line: Line) -> bool:
        """The API server logs a bad request with a traceback, whose lines may lack its prefix."""
        is_front_end = processes.is_front_end(line.process.title)
        if line.level:
            is_unnamed = not (processes.is_vllms(line.process.title) or line.process.rank is not None)
            is_of_front_end = is_front_end or (is_unnamed and bool(log_lines.FRONT_END_MODULE.fullmatch(line.module)))
            self._is_in_request_error = is_of_front_end and line.level != "INFO"
            return is_of_front_end and line.level != "CRITICAL"
        is_raw = not processes.is_vllms(line.process.title) and not _FROM_NCCL.search(line.text)
        is_python = log_lines.TRACEBACK.search(line.text) or _ERROR.search(line.text)
        return is_front_end or (is_raw and self._is_in_request_error and bool(is_python))

    def _read_own_failure(self, line: Line, at: Moment) -> None:
        run, text, process = self._run, line.text, line.process
        is_quiet = line.level in ("DEBUG", "INFO", "WARNING")
        fails_to_start = bool(log_lines.FAILED_START.search(text))
        if fails_to_start or log_lines.FAILED_STEP.search(text) or self._is_inside_fatal_traceback(line, at):
            run.has_failed_to_start |= fails_to_start
            if log_lines.OF_THE_MP_EXECUTOR in text:
                run.quoted_config.setdefault("executor", "mp")
            # Until its error is read, it may be a victim.
            if ending := self._end(process, Ending("follows", at, line.quote)):
                self._open[process] = _Traceback(ending, at.position + _PATIENCE)
                self._exit = self._exit or (ending if fails_to_start or processes.is_engine(process.title) else None)
        elif _FROM_NCCL.search(text):
            self._watchdog(line, at)
        elif _MISMATCH.search(text):
            _fingerprints(_FINGERPRINT.findall(text), line.quote, run)
        elif log_lines.SIZES_DIFFER.search(text):
            self._end(process, Ending("sizes_differ", at, line.quote))
        elif (log_lines.TIMEOUT.search(text) or log_lines.RPC_TIMEOUT.search(text)) and not is_quiet:
            self._end(process, Ending("timed_out", at, line.quote, _timeout_name(text)))
        elif log_lines.LOST_PEER.search(text) and "gloo" in text:
            self._end(process, Ending("lost_peer", at, line.quote))
        elif log_lines.NATIVE_CRASH.search(text):
            self._end(process, Ending("died", at, line.quote))
        is_python = not is_quiet and (
            log_lines.TRACEBACK.search(text) or _ERROR.search(text) or PYTHON_FRAME.search(text)
        )
        is_orphan = log_lines.PARENT_EXITED.search(text)
        if line.level in _ERROR_LEVELS or is_python or is_orphan or log_lines.OTHER_TROUBLE.search(text):
            self.note_error(line, at)

    def _is_inside_fatal_traceback(self, line: Line, at: Moment) -> bool:
        """Whether the line is of a traceback that ends its process's work, though the line that says so is missing."""
        text, process = line.text, line.process
        is_frame, is_head = PYTHON_FRAME.search(text), log_lines.TRACEBACK.search(text)
        previous = self._previous.get(process)
        if is_head and previous and previous.level in _ERROR_LEVELS and not _IN_A_CHAIN.search(previous.text):
            self._harmless_at[process] = at.seconds  # it has an opening line, and that is none of the fatal ones
        if line.level not in ("", *_ERROR_LEVELS) or abs(self._harmless_at.get(process, -math.inf) - at.seconds) <= 1:
            return False
        if log_lines.FATAL_MODULE.fullmatch(line.module) and line.level:
            return bool(is_frame or is_head or _OPENS_WITH_ERROR.search(text))
        if process.rank is not None and not line.level:  # torch gives this prefix to an exception that nothing caught
            return bool(is_frame or is_head)
        begins_in_it = not self._run.has_start and process not in self._has_logged
        return (
            bool(is_frame)
            and begins_in_it
            and (processes.is_worker(process.title) or processes.is_engine(process.title))
        )

    def _follow_traceback(self, line: Line, at: Moment) -> None:
        # Recent releases print a raw traceback without the process's prefix.
        is_unnamed = not processes.is_vllms(line.process.title) and line.process.rank is None and not line.level
        traceback = self._open.get(line.process) or (next(reversed(self._open.values()), None) if is_unnamed else None)
        if traceback is None or at.position > traceback.until:
            return
        ending, text = traceback.ending, line.text
        if frame := PYTHON_FRAME.search(text):
            if ending.error is None and len(traceback.frames) < _MAX_FRAMES:  # of chained exceptions, the first counts
                traceback.frames.append(Frame(frame[3], frame[1], int(frame[2])))
                ending.stack = tuple(traceback.frames[::-1])
        elif (error := _ERROR.search(text)) and not re.search(r"\b(raise|except) ", text[: error.end()]):
            kind = _kind_of_error(text[error.start() :])
            if kind == "raised" and frames.awaits_workers(ending.stack):
                kind = "follows"
            if ending.error is None or (ending.kind == "follows" and kind == "timed_out"):
                ending.kind, ending.quote = kind, line.quote
                ending.error = _timeout_name(text) if kind == "timed_out" else error[1].rpartition(".")[2]
        else:
            return
        traceback.until = at.position + _PATIENCE + 8 * len(self._open)

    def _end(self, process: ProcessId, ending: Ending) -> Ending | None:
        """Only a process's first ending counts."""
        record = self._run.record(process)
        if record.ending is not None:
            return None
        record.ending = ending
        self._ended.add(process)
        return ending

    def _watchdog(self, line: Line, at: Moment) -> None:
        """The counters in a `dump signal` line are the default group's, and so are not read."""
        run, text, process = self._run, line.text, line.process
        if found := _WATCHDOG.search(text):
            position, number, size = int(found[1]), int(found[2]), int(found[4] or 0)
            process = process._replace(rank=position) if process.rank is None else process
            record = run.record(process)
            if not any(number in operations for operations in record.operations.values()):
                # Until a line names the group, the first rank of a block of neighbours stands for it.
                guess = f"?{(process.rank or 0) - position}"
                record.operations.setdefault(guess, {})[number] = issued(number, found[3], size)
                record.quotes = [*record.quotes[:1], line.quote]
            if found[3] == "GATHER" and size and 1 < int(found[5] or 0) // size <= MAX_PROCESSES:
                run.quoted_config["tp"] = int(found[5]) // size  # the gather's root gets a part from each rank
            self._end(process, Ending("timed_out", at, line.quote, "watchdog"))
        elif "terminated with exception" in text and (error := re.search(r"exception: (\w+ error)", text)):
            self._end(process, Ending("raised", at, line.quote, error[1]))
        if named := _GROUP.search(text):
            operations = run.record(process).operations
            for guess in [group for group in operations if group.startswith("?")]:
                name = named[1] if "GUID" in named[0] else f"{named[1]} of rank {guess[1:]}"
                operations.setdefault(name, {}).update(operations.pop(guess))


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
    if log_lines.CAUSED_BY_ANOTHER.search(text):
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


def _victim(named: dict[str, str], speaker: ProcessId) -> ProcessId:
    if "local" in named:
        return ProcessId(processes.worker_title(speaker.title, named["local"]))
    pid, rank = (int(named[key]) if key in named else None for key in ("pid", "rank"))
    return ProcessId(named.get("title", ""), pid, rank=rank)
