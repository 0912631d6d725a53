"""Reads a log from its oldest line to its newest, and keeps what still holds at its end.

A sign of trouble stays until a later line shows that vLLM worked again. Health checks never show that, since vLLM
answers them while it hangs.
"""

import collections
import re
from collections.abc import Iterator, Sequence

from stallscope.model.blind_spots import Unseen
from stallscope.model.diagnosis import Quote
from stallscope.probeless.observations import Moment, Notice, Observations, ProcessId, Statistics, Throughput
from stallscope.probeless.text import timeline
from stallscope.probeless.text.endings import EndingReader
from stallscope.probeless.text.incidents import IncidentReader
from stallscope.probeless.text.stack_dumps import StackReader
from stallscope.probeless.text.start_up import StartUpReader
from stallscope.probeless.text.surroundings import SurroundingsReader
from stallscope.probeless.text.timeline import LogFile, Timeline
from stallscope.probeless.text.wrappers import Line
from stallscope.vllm import config_fields, log_lines, processes, scheduler_dump

# The statistics that follow an error still count the tokens from before it.
_RECOVERED_SECONDS = 30
# vLLM logs statistics every 10 s while it makes tokens.
_OVERDUE_SECONDS = 60
# A long prefill runs for minutes without a token.
_LONG_PREFILL_SECONDS = 300
# Where lines have no time, so many requests with no token behind them are more than the last seconds of a healthy log.
_MANY_REQUESTS, _MANY_WITHOUT_STATISTICS = 3, 10
_DEFAULT_NOTICE_SECONDS = 60
_LONGEST_GOOD_SIGN = 900
_NARROW_COLUMNS = 180
_FRAMES_IN_A_LINE = 3


def read(files: Sequence[LogFile]) -> Iterator[Observations]:
    """Takes the parts of one log. If several servers wrote to it, the tokens of one say nothing of another."""
    whole = timeline.in_order(files)
    servers = {line.origin for *_, line in whole.lines if log_lines.STATISTICS_OPENING in line.text}
    by_server = collections.defaultdict(list)
    for entry in whole.lines:
        by_server[entry[2].origin if len(servers) > 1 else ""].append(entry)
    yield from (_read_starts(whole._replace(lines=lines), files[-1].name) for lines in by_server.values())
    for file in files:
        if any("Thread " in line.text and line.text.count(".py:") > _FRAMES_IN_A_LINE for line in file.lines):
            text = f"The stacks in {file.name} have lost their line ends, and were not read. Save them again."
            yield Observations(notes=[Unseen.INPUT_LEFT_OUT.says(text)], is_partly_read=True)
        if line := _cut_at_a_column(file):
            text = f"The lines of {file.name} are cut off at column {len(line.text)}. Save them whole, without a pager."
            yield Observations(notes=[Unseen.LOG_INCOMPLETE.says(text)], is_partly_read=True)
        if file.is_shortened:
            text = f"{file.name} has too many errors and waits to keep, so a part of its middle was not read."
            yield Observations(notes=[Unseen.INPUT_LEFT_OUT.says(text)], has_gaps=True)


def _cut_at_a_column(file: LogFile) -> Line | None:
    """One of the longest lines, if most of vLLM's are that long, and its statistics do not fit."""
    lines = [line for line in file.lines if line.own_time is not None]
    width = max((len(line.text) for line in lines), default=0)
    full = [line for line in lines if len(line.text) >= width - 1 and not log_lines.STATISTICS.search(line.text)]
    return full[0] if width < _NARROW_COLUMNS and len(full) > max(2, len(lines) / 2) else None


def _read_starts(log: Timeline, name: str) -> Observations:
    """The observations of the last start that shows trouble, or else of the last start."""
    reader, troubled, restarts = _RunReader(log), None, 0
    for position, (seconds, is_timed, line) in enumerate(log.lines):
        if reader.is_next_start(line):
            run, reader = reader.finish(), _RunReader(log)
            troubled, restarts = (run, 1) if run.is_troubled else (troubled, restarts + 1)
        reader.read(line, Moment(seconds, position, is_timed))
    if (run := reader.finish()).is_troubled or troubled is None:
        return run
    later = "once" if restarts == 1 else f"{restarts} times"
    text = f"This is about an earlier start. In {name}, vLLM starts again {later} after it."
    troubled.notes.append(Unseen.EARLIER_START.says(text))
    return troubled


def _start_in(line: Line) -> re.Match[str] | None:
    if log_lines.REQUEST_TEXT.search(line.text) or IncidentReader.is_ours(line):
        return None
    return log_lines.ENGINE_START.search(line.text) or log_lines.SERVER_START.search(line.text)


class _RunReader:
    """Reads the lines of one start."""

    def __init__(self, log: Timeline) -> None:
        self._run = run = Observations()
        self._is_ordered = log.is_ordered
        self._stacks, self._endings = StackReader(run), EndingReader(run, log)
        self._start_up, self._surroundings, self._incidents = (
            StartUpReader(run),
            SurroundingsReader(run),
            IncidentReader(),
        )
        self._starters: set[tuple[str, ProcessId]] = set()
        self._waiters: set[ProcessId] = set()
        self._is_initialised = self._is_up = False
        # The requests that no token has followed yet, and the first known time after the first of them.
        self._requests: list[tuple[object, Moment, Quote]] = []
        self._requests_since: float | None = None
        self._last_time = self._stop_time = 0.0
        self._last_activity = Moment(0.0, -1)
        self._failed_answers: dict[object, Quote] = {}
        self._unfinished_batches: dict[ProcessId, Quote] = {}

    def is_next_start(self, line: Line) -> bool:
        """Each engine and each externally launched rank announces a start, but none does so twice."""
        if not (found := _start_in(line)):
            return False
        self._stacks.close()
        starter = (found[0][:8], line.process._replace(pid=None))
        is_repeated = starter in self._starters and bool(line.process.title)
        self._starters.add(starter)
        is_over = any(record.ending or record.samples or record.notices for record in self._run.records.values())
        is_over |= bool(self._run.has_start and (wait := self._run.start_up_wait) and wait.seconds >= _OVERDUE_SECONDS)
        return is_repeated or is_over or self._is_up or self._endings.is_stopped or bool(self._run.throughput)

    def read(self, line: Line, at: Moment) -> None:
        run, text = self._run, line.text
        if self._incidents.read(line) or self._stacks.read(line):
            return
        if at.is_timed and not self._stop_time:
            self._last_time = at.seconds
            self._requests_since = self._requests_since or (at.seconds if self._requests else None)
        if not (self._serving(line, at) or self._waiting(line, at) or self._starting(line, at)):
            self._endings.read(line, at)
            self._surroundings.read(line)
        elif not log_lines.REQUEST_TEXT.search(text):  # a line whose end was lost holds the next message too
            if log_lines.OTHER_TROUBLE.search(text) and not log_lines.QUEUE_NOTICE.search(text):
                self._endings.read(line, at)
            self._surroundings.read_other_engine(line)
            if len(text) > _LONGEST_GOOD_SIGN and line.quote in (run.good_sign, run.came_up):
                run.unconfirmed = line.quote
        if not (self._is_up or run.throughput):
            self._start_up.read(line, at, is_stopped=self._endings.is_stopped)
        if at.is_timed and self._endings.is_stopped:
            self._stop_time = at.seconds
        if line.process.pid and processes.is_worker(line.process.title):
            run.record(line.process)
        run.has_own_lines |= bool(line.module) or run.has_start
        run.has_gaps |= bool(log_lines.MERGED_BY_RAY.search(text))

    def finish(self) -> Observations:
        run = self._run
        self._stacks.close()
        self._endings.finish(self._last_time)
        run.incident = self._incidents.finish()
        run.error = run.error or next(iter(self._failed_answers.values()), None)
        run.unconfirmed = run.unconfirmed or next(iter(self._unfinished_batches.values()), None)
        run.is_initialised = self._is_initialised
        if not run.is_asleep:
            self._judge_silence()
        return run

    def _judge_silence(self) -> None:
        """vLLM logs no statistics while it makes no token, so their absence after a request means something."""
        run = self._run
        timed = [(at.seconds, quote) for _, at, quote in self._requests if at.is_timed]
        for throughput in run.throughput.values():
            last = throughput.last
            later = [(seconds, quote) for seconds, quote in timed if seconds >= last.at.seconds]
            if throughput.is_starved and later and later[-1][0] - later[0][0] >= _OVERDUE_SECONDS:
                silent = later[-1][0] - last.at.seconds
                if silent >= _LONG_PREFILL_SECONDS or not last.running:
                    throughput.silent_seconds, run.unconfirmed = silent, later[-1][1]
            elif last.has_tokens and last.requests and self._last_time - last.at.seconds > _OVERDUE_SECONDS:
                run.unconfirmed = last.quote
        count = max(collections.Counter(kind for kind, *_ in self._requests).values(), default=0)
        is_busy = any(throughput.last.has_tokens for throughput in run.throughput.values())
        are_many = not is_busy and count >= (
            _MANY_WITHOUT_STATISTICS if self._is_up and not run.throughput else _MANY_REQUESTS
        )
        if are_many or (self._requests_since and self._last_time - self._requests_since > _OVERDUE_SECONDS):
            run.unconfirmed = run.unconfirmed or self._requests[-1][2]

    def _is_later(self, at: Moment) -> bool:
        """Whether this line can be trusted to have come after those that were read before it."""
        return at.is_timed or self._is_ordered

    def _starting(self, line: Line, at: Moment) -> bool:
        run, text = self._run, line.text
        if found := _start_in(line):
            self._starters.add((found[0][:8], line.process._replace(pid=None)))
            self._endings.is_a_server |= not found.groups()
            run.config.update(config_fields.fields(text))
            run.latest = line.quote
            if found.groups():
                run.version, run.name, run.has_start = found[2], config_fields.model_name(text), True
                run.config.update({} if found[1] == "V1 " else {"runner": "v0"})
        elif found := log_lines.V0_DRAFTER.search(text):
            run.config.update(runner="v0", spec_method="medusa" if found[1] else "other")
        elif log_lines.KV_CACHE_SIZE.search(text) or log_lines.CONCURRENCY.search(text):
            self._kv_cache(line)
        elif log_lines.ENGINE_READY.search(text):
            self._is_initialised, run.latest = True, line.quote
            run.has_served |= not self._endings.is_a_server
            self._forget_waits(at, processes.index(line.process.title, "DP"))
            self._endings.forget_error(at.seconds + 1)
        elif log_lines.ROUTES.search(text):
            self._is_initialised = self._endings.is_a_server = True
        elif log_lines.SERVER_READY.search(text):
            self._comes_up(line, at)
        else:
            return False
        return True

    def _kv_cache(self, line: Line) -> None:
        """V1 sizes it before it warms up and captures its graphs, where a start may yet hang."""
        run = self._run
        if found := log_lines.KV_CACHE_SIZE.search(line.text):
            run.config["kv_tokens"] = int("0" + found[1].replace(",", ""))
        if found := log_lines.CONCURRENCY.search(line.text):
            run.config.update(max_model_len=int("0" + found[1].replace(",", "")), kv_is_tight=float(found[2]) <= 1)
        run.latest = line.quote
        self._is_initialised |= run.config.get("runner") == "v0"

    def _comes_up(self, line: Line, at: Moment) -> None:
        run = self._run
        # A line without a time, in a log that does not reach back to the start, may be from another file.
        if not self._is_up and not run.throughput and self._is_later(at):
            self._forget_waits(at, None)
            self._endings.forget_error(at.seconds + 1)
        self._is_initialised = self._is_up = self._endings.is_a_server = run.has_served = True
        run.came_up, run.start_up_wait = run.came_up or line.quote, None

    def _serving(self, line: Line, at: Moment) -> bool:
        run, text = self._run, line.text
        if found := log_lines.REQUEST_TEXT.search(text):
            if found[0].startswith("Received"):
                self._takes_request(log_lines.REQUEST_TEXT, line, at)
        elif found := log_lines.STATISTICS.search(text):
            self._statistics(found, line, at)
        elif log_lines.STATISTICS_OPENING in text:  # cut short, or in a form that is not known
            run.unconfirmed = line.quote
        elif found := log_lines.ANSWER.search(text):
            self._answer(log_lines.ANSWER, int(found[1]), line, at)
        elif found := log_lines.HEALTH_ANSWER.search(text):
            self._answer(log_lines.HEALTH_ANSWER, int(found[1]), line, at)
        elif log_lines.REQUEST_ADDED.search(text):
            self._takes_request(log_lines.REQUEST_ADDED, line, at)
            if run.has_start:
                self._comes_up(line, at)
        elif log_lines.REQUEST_FINISHED.search(text):
            run.good_sign, run.has_served = line.quote, True
            self._requests, self._requests_since = [], None
        elif found := log_lines.OFFLINE_PROGRESS.search(text):
            self._batch(found[1] == "100", line, at)
        elif (pauses := log_lines.PAUSES.search(text)) or log_lines.RESUMES.search(text):
            run.is_asleep = bool(pauses) and self._is_later(at)
            for throughput in run.throughput.values():  # the pause is no part of a stall
                throughput.first = throughput.last = throughput.last._replace(at=at) if not pauses else throughput.last
        else:
            return False
        return True

    def _batch(self, is_finished: bool, line: Line, at: Moment) -> None:
        """A script's progress bar."""
        run, bar = self._run, line.process
        self._is_initialised = run.has_served = True
        if not is_finished:
            self._unfinished_batches[bar] = line.quote
        elif self._is_later(at) or bar not in self._unfinished_batches:
            self._unfinished_batches.pop(bar, None)
            self._forget_waits(at, None)
            run.good_sign = line.quote
        self._endings.is_in_a_batch = bool(self._unfinished_batches)

    def _takes_request(self, kind: object, line: Line, at: Moment) -> None:
        if not self._endings.is_stopped:
            self._requests.append((kind, at, line.quote))
            self._requests_since = self._requests_since or (at.seconds if at.is_timed else None)

    def _answer(self, kind: object, status: int, line: Line, at: Moment) -> None:
        """A stream's 200 is logged before its first token, so an answer alone does not show that vLLM serves."""
        self._endings.is_a_server, is_request = True, kind is log_lines.ANSWER
        if status >= 500 and not self._endings.is_stopped:
            self._failed_answers[kind] = line.quote
        elif status == 200:
            if self._is_later(at):
                self._failed_answers.pop(kind, None)
            if self._is_initialised and not self._is_up:
                self._comes_up(line, at)
            if is_request:
                self._takes_request(kind, line, at)
                self._last_activity = at
        elif is_request and self._requests and self._requests[-1][0] is not kind:  # it was received, and refused
            self._requests.pop()
            self._requests_since = self._requests_since if self._requests else None

    def _statistics(self, found: re.Match[str], line: Line, at: Moment) -> None:
        run = self._run
        engine, deferred, usage = (
            (match[1] if (match := pattern.search(line.text)) else "0")
            for pattern in (log_lines.ENGINE_NUMBER, log_lines.DEFERRED, log_lines.KV_USAGE)
        )
        has_tokens = bool((found["prompt"] + found["output"]).strip("0."))
        if self._endings.is_stopped and not has_tokens:
            return
        counts = int(found["running"]), int(found["waiting"]), int(deferred)
        latest = Statistics(at, line.quote, has_tokens, *counts, float(usage))
        throughput = run.throughput.setdefault(int(engine), Throughput(latest, latest))
        if has_tokens or throughput.last.has_tokens:
            self._requests, self._requests_since = [], None
        if self._is_later(at) or not throughput.is_starved:
            throughput.add(latest)
        self._is_initialised = run.has_served = True
        run.start_up_wait = None
        if has_tokens or not latest.requests:
            run.good_sign = line.quote
        if has_tokens and self._is_later(at):
            run.unconfirmed, self._last_activity = None, at
            self._failed_answers.pop(log_lines.ANSWER, None)
            self._forget_waits(at, int(engine) if log_lines.ENGINE_NUMBER.search(line.text) else None)
            self._endings.forget_endings(at.seconds - _RECOVERED_SECONDS, int(engine))
            self._endings.forget_error(at.seconds - _RECOVERED_SECONDS * bool(latest.requests))
            self._incidents.forget_closed()

    def _waiting(self, line: Line, at: Moment) -> bool:
        run, text = self._run, line.text
        if found := log_lines.QUEUE_NOTICE.search(text):
            is_idle = (
                processes.is_worker(line.process.title) and found[1] and log_lines.NOTICE_OF_A_REAL_WAIT not in text
            )
            notice = Notice(at, line.quote, int(found[2] or _DEFAULT_NOTICE_SECONDS), is_v0=not found[1])
            notices = [] if is_idle else run.record(line.process).notices
            # People leave repeated notices out, so a gap begins a new wait only if something was served in it.
            if notices and notices[-1].at.seconds + 2 * notice.seconds < at.seconds:
                notices[:] = [] if self._last_activity.position > notices[-1].at.position else notices
            notices[1:] = [notice]
            self._waiters.add(line.process)
            if found[1]:
                run.quoted_config.setdefault("executor", "mp")
        elif log_lines.SCHEDULER_DUMP.search(text):
            run.record(line.process).scheduler_output = scheduler_dump.fields(text)
            self._endings.note_error(line, at)
            run.has_served = True
        elif (found := log_lines.FAILED_STEP_CONFIG.search(text)) and not _start_in(line):
            run.version, run.name = found[1], config_fields.model_name(text)
            run.config.update(config_fields.fields(text))
            self._endings.note_error(line, at)
        else:
            return False
        return True

    def _forget_waits(self, at: Moment, replica: int | None) -> None:
        """A wait that the end of start-up or more tokens followed was slow, and not hung."""
        for waiter in list(self._waiters) if self._is_later(at) else ():
            if replica is None or processes.index(waiter.title, "DP") in (None, replica):
                self._run.record(waiter).notices = []
                self._waiters.remove(waiter)
