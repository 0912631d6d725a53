"""Reads a log. Nearly all of it says nothing of a hang, so only the lines around certain words are taken apart."""

import re
from collections.abc import Iterable, Iterator

from stallscope.model.blind_spots import Unseen
from stallscope.model.diagnosis import Quote
from stallscope.probeless.observations import DAY, Moment, Observations, ProcessId, Request, Throughput
from stallscope.probeless.text import endings, stack_dumps, wrappers
from stallscope.probeless.text.wrappers import Line
from stallscope.vllm import config_fields, log_lines, processes, scheduler_dump

_DATE = re.compile(r"[A-Z][a-z]{2} [A-Z][a-z]{2} {1,2}\d\d? (\d\d):(\d\d):(\d\d)(?: [AP]M)? [\w+-]{2,6} 20\d\d$")
_DATE_TRIGGER = re.compile(r":\d\d (?:[AP]M )?[A-Z+-]\w{1,5} 20\d\d")
_ROUTINE_LINES = 128
_LINES_BEFORE_A_STACK = 5
_RECOVERED_SECONDS = 30
_MAX_QUOTE = 300


_LEAP_DAY, _DECEMBER, _FEBRUARY = 59 * DAY, 335 * DAY, 31 * DAY


class Clock:
    """vLLM logs no year. This makes its times run on across the end of February and of December."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._last: float | None = None
        self._years = 0
        self._is_leap_year = False

    def set(self, into_leap_year: float) -> None:
        """A year counts as a leap year once the log has shown its 29 February."""
        if self._last is not None:  # lines of two processes may come out of order
            self._years += self._last >= _DECEMBER and into_leap_year < _FEBRUARY
            self._years -= self._last < _FEBRUARY and into_leap_year >= _DECEMBER
        self._last = into_leap_year
        self._is_leap_year |= 0 <= into_leap_year - _LEAP_DAY < DAY
        missing = DAY * (into_leap_year > _LEAP_DAY and not self._is_leap_year)
        self.seconds = into_leap_year - missing + self._years * (365 + self._is_leap_year) * DAY


class LogReader:
    def __init__(self, name: str) -> None:
        self._name = name
        self._run = Observations()
        self._troubled: Observations | None = None
        self._restarts = 0
        self._starters: set[tuple[str, ProcessId]] = set()
        self._has_served = self._is_a_server = False
        self._clock = Clock()
        self._stacks, self._endings = stack_dumps.StackReader(name), endings.EndingReader()

    def read(self, pieces: Iterable[str]) -> Observations:
        """Of the last start that shows trouble, or else of the last."""
        number = 1
        for piece in wrappers.rejoined(pieces):
            position, starts = 0, _starts_of_interest(piece)
            while position < len(piece):
                if not (self._stacks.is_open or self._endings.is_open):
                    start = next((each for each in starts if each >= position), len(piece))
                    number, position = number + piece.count("\n", position, start), start
                if position < len(piece):
                    end = piece.index("\n", position)
                    if (raw := piece[position:end]) != wrappers.JOINED:
                        self._line(wrappers.unwrap(raw), number)
                    number, position = number + 1, end + 1
        self._stacks.close()
        if self._run.is_troubled or self._troubled is None:
            return self._run
        later = "once" if self._restarts == 1 else f"{self._restarts} times"
        text = f"This is about an earlier start: in {self._name}, vLLM starts again {later} after it."
        self._troubled.notes.append(Unseen.EARLIER_START.says(text))
        return self._troubled

    def _line(self, line: Line, number: int) -> None:
        if line.seconds is not None:
            self._clock.set(line.seconds)
        text, at = line.text, Moment(self._clock.seconds, number)
        quote = Quote(self._name, number, text if len(text) <= _MAX_QUOTE else text[:_MAX_QUOTE] + "...")
        if self._stacks.read(line, quote, self._run):
            return
        if found := log_lines.STATISTICS.search(text):
            self._statistics(found, at, quote, line.stamp)
        elif found := log_lines.REQUEST.search(text):
            self._run.requests[1:] = [Request(line.stamp, int(found[1]), quote)]
        elif found := log_lines.ENGINE_START.search(text) or log_lines.SERVER_START.search(text):
            self._start(found, line)
            self._run.latest = quote
        elif found := log_lines.QUEUE_NOTICE.search(text):
            notices = self._run.record(line.process).notices
            notices[1:] = [(at, quote)]
            self._run.held.add(line.process)
            if found[1]:
                self._run.quoted_config.setdefault("executor", "mp")
        elif log_lines.SCHEDULER_DUMP.search(text):
            self._run.record(line.process).scheduler_output = scheduler_dump.fields(text)
        else:
            self._endings.read(line, at, quote, self._run)
            self._life(line, at, quote)
            self._surroundings(line, quote)
        if line.process.pid and processes.is_worker(line.process.title):
            self._run.record(line.process)
        self._run.has_gaps |= bool(log_lines.MERGED_BY_RAY.search(text))

    def _start(self, found: re.Match[str], line: Line) -> None:
        """Each engine and each externally launched rank announces a start, but none does so twice."""
        starter = (found[0][:8], line.process._replace(pid=None))
        self._stacks.close()
        is_over = any(each.ending or each.samples for each in self._run.records.values())
        has_ended = self._has_served or self._run.stopped or is_over
        if has_ended or (starter in self._starters and line.process.title):
            self._restarts = 1 if self._run.is_troubled else self._restarts + 1
            self._troubled = self._run if self._run.is_troubled else self._troubled
            self._run, self._starters, self._has_served = Observations(), set(), False
            self._endings = endings.EndingReader()
        run = self._run
        self._starters.add(starter)
        self._is_a_server |= not found.groups()
        run.config.update(config_fields.fields(line.text))
        if found.groups():
            run.version, run.name, run.has_start = found[2], config_fields.model_name(line.text), True
            if found[1] != "V1 ":
                run.config["runner"] = "v0"

    def _life(self, line: Line, at: Moment, quote: Quote) -> None:
        run, text = self._run, line.text
        self._is_a_server |= processes.is_front_end(line.process.title)
        if (is_up := bool(log_lines.SERVER_READY.search(text))) or log_lines.ENGINE_READY.search(text):
            self._forget_waits(None)
            self._has_served |= is_up
            run.ready, run.has_served = quote, run.has_served or is_up or not self._is_a_server
        elif log_lines.REQUEST_ADDED.search(text):
            run.ready, run.has_served = quote, True
        elif found := log_lines.KV_CACHE_SIZE.search(text) or log_lines.CONCURRENCY.search(text):
            self._kv_cache(found, quote)
        elif log_lines.NCCL_START.search(text):
            run.latest, run.nccl_started = quote, line.seconds
        elif log_lines.AWAITS_ENGINES.search(text):
            run.latest = quote
        elif log_lines.EXIT.search(text):
            run.has_exited = True
        elif log_lines.STOP.search(text):
            run.stopped = run.stopped or at
        elif (sleeps := log_lines.FALLS_ASLEEP.search(text)) or log_lines.WAKES_UP.search(text):
            run.is_asleep = bool(sleeps)
        elif found := log_lines.V0_DRAFTER.search(text):
            run.config.update(runner="v0", spec_method="medusa" if found[1] else "other")
        elif found := log_lines.REPEATED_CONFIG.search(text):
            run.version, run.name = found[1], config_fields.model_name(text)
            run.config.update(config_fields.fields(text))

    def _kv_cache(self, found: re.Match[str], quote: Quote) -> None:
        """V1 sizes it before it warms up and captures its graphs, where a start may yet hang."""
        run, tokens = self._run, int("0" + found[1].replace(",", ""))
        run.config |= (
            {"kv_tokens": tokens}
            if found.lastindex == 1
            else {"max_model_len": tokens, "kv_is_tight": float(found[2]) <= 1}
        )
        run.latest = quote
        if run.config.get("runner") == "v0":
            run.ready = quote

    def _surroundings(self, line: Line, quote: Quote) -> None:
        """What is not vLLM's own log: another engine's, a shell's, or a person's words."""
        run, text = self._run, line.text[:4000]
        if other := next((name for name, words in log_lines.OTHER_ENGINES.items() if words.search(text)), None):
            run.other_engine, run.latest = other, quote
        elif found := _DATE.search(text):
            run.dumped_at = (int(found[1]) * 60 + int(found[2])) * 60 + int(found[3])
        elif line.seconds is None and log_lines.QUOTED_CONFIG.search(text):
            run.quoted_config = {**config_fields.quoted_fields(text), **run.quoted_config}
        if line.seconds is None and (found := log_lines.QUOTED_VERSION.search(text)):
            run.quoted_version = found[1]

    def _statistics(self, found: re.Match[str], at: Moment, quote: Quote, stamp: float | None) -> None:
        run, engine = self._run, int(number[1]) if (number := log_lines.ENGINE_NUMBER.search(found.string)) else 0
        has_tokens = bool((found[1] + found[2]).strip("0."))
        latest = Throughput(at, quote, has_tokens, int(found[3]), int(found[4]), int(found[5] or 0), stamp)
        first = run.throughput.get(engine, (latest,))[0]
        goes_on = (
            not has_tokens and not first.tokens and first.running + first.waiting and latest.running + latest.waiting
        )
        run.throughput[engine] = (first if goes_on else latest, latest)
        run.ready, self._has_served = run.ready or quote, True
        run.has_served, run.requests = True, []
        if has_tokens:
            self._forget_waits(engine)

    def _forget_waits(self, engine: int | None) -> None:
        """What came before the end of start-up, or before more tokens, was slow and not hung."""
        for process_id in list(self._run.held):
            record, replica = self._run.record(process_id), processes.index(process_id.title, "DP")
            if engine is None or replica is None or replica == engine:
                record.notices = []
                ending = record.ending
                if ending and engine is not None and self._clock.seconds - ending.at.seconds > _RECOVERED_SECONDS:
                    record.ending = None
                if record.ending is None:
                    self._run.held.remove(process_id)


def _starts_of_interest(piece: str) -> Iterator[int]:
    starts: set[int] = set()
    for pattern in log_lines.PATTERNS:
        for keyword in pattern.wordings:
            found = list(_lines_with(piece, keyword))
            # Where nothing else happens, only the first and the last of the routine lines can matter.
            is_routine = pattern in (log_lines.STATISTICS, log_lines.REQUEST, log_lines.REQUEST_ADDED)
            starts.update(found[:1] + found[-_ROUTINE_LINES:] if is_routine else found)
    for frame in stack_dumps.FRAME_TRIGGER.finditer(piece):
        start = piece.rfind("\n", 0, frame.start()) + 1
        for _ in range(_LINES_BEFORE_A_STACK):
            if start in starts:
                break
            starts.add(start)
            start = piece.rfind("\n", 0, max(0, start - 1)) + 1
    starts.update(piece.rfind("\n", 0, date.start()) + 1 for date in _DATE_TRIGGER.finditer(piece))
    return iter(sorted(starts))


def _lines_with(piece: str, word: str) -> Iterator[int]:
    position = piece.find(word)
    while position >= 0:
        yield piece.rfind("\n", 0, position) + 1
        position = piece.find(word, piece.index("\n", position))
