"""Reads what stands around vLLM's log: scrapes of its metrics, the output of `date`, prose and other logs."""

import re

from stallscope.probeless.observations import DAY, Observations, Scrape
from stallscope.probeless.text.wrappers import Line
from stallscope.vllm import config_fields, log_lines

_TIME_OF_DAY = re.compile(r"(?<![\d:.+-])([0-2]?\d):([0-5]\d)(?::([0-5]\d))?(?![\d:<\]])(?: ([AP]M))?")
_YEAR = re.compile(r"\b20\d\d\b")
_EPOCH = re.compile(r"\W{0,9}(1\d{9})(?:\.\d+)?\W{0,9}")
_DURATION = re.compile(
    r"(?i)\b(?:after|for) (?:over |about |more than |~)?(\d{1,4})\+? ?(min|h\b|hour)|(\d{1,4}) ?(min|hour)\w* later"
)
_TP = re.compile(
    r"(?i)(?:\btp ?= ?|--tp[ =]|\btensor[ -]parallel(?:ism)?(?:[ -]size)?(?: of| is| ?[=:])? ?)(\d{1,3})\b"
)
_ENGINE_LABEL = re.compile(r'engine="(\d{1,4})"')
_CONFIG_WORDS = re.compile(r'parallel[_-]size|vllm serve|specula|method"| -[tpd]p ')
_STAMPED_WORDS = re.compile(r"\W{0,9}20\d\d-\S+Z\W* \w")
_MAX_DATE_LINE = 120


class SurroundingsReader:
    def __init__(self, run: Observations) -> None:
        self._run = run
        self._time_of_day: float | None = None
        self._scrapes: dict[int, Scrape] = {}

    def read(self, line: Line) -> None:
        text = line.text[:4000]
        self.read_other_engine(line)
        if found := log_lines.METRIC.search(text):
            self._sample(found, line)
        elif line.own_time is None and not line.level and "NCCL " not in text and 'File "' not in text:
            self._date(text)
            self._prose(text)

    def read_other_engine(self, line: Line) -> None:
        if other := next((name for name, words in log_lines.OTHER_ENGINES.items() if words.search(line.text)), None):
            self._run.other_engine, self._run.latest = other, line.quote

    def _sample(self, found: re.Match[str], line: Line) -> None:
        """A scrape ends where one of its series comes again."""
        name, labels, value, milliseconds = found.groups("")
        engine = int(label[1]) if (label := _ENGINE_LABEL.search(labels)) else 0
        scrape = self._scrapes.get(engine)
        if scrape is None or name in scrape.values:
            stamp = int(milliseconds) / 1000 if milliseconds else line.stamp
            time = self._time_of_day if self._time_of_day is not None else stamp
            scrape = self._scrapes[engine] = Scrape(engine, None if time is None else time % DAY, line.quote)
            self._run.scrapes.append(scrape)
        scrape.values[name] = float(value)

    def _date(self, text: str) -> None:
        if epoch := _EPOCH.fullmatch(text):
            self._time_of_day = int(epoch[1]) % DAY
        elif len(text) < _MAX_DATE_LINE and "%" not in text and (times := _TIME_OF_DAY.findall(text)):
            if len(times) == 1 and _STAMPED_WORDS.match(text):
                return
            # A wrapper's stamp may stand before it, and a zone's offset behind it.
            hours, minutes, seconds, half = next((time for time in reversed(times) if time[2]), times[0])
            hour = int(hours) % 12 + 12 * (half == "PM") if half else int(hours)
            self._time_of_day = (hour * 60 + int(minutes)) * 60 + int(seconds or 0)
            if seconds and _YEAR.search(text) and _is_only_a_date(text):
                self._run.dumped_at = self._time_of_day
        else:
            return
        self._scrapes = {}

    def _prose(self, text: str) -> None:
        run = self._run
        found = config_fields.quoted_fields(text) if _CONFIG_WORDS.search(text) else {}
        # A report often says which smaller size works, so the largest is the one that hangs.
        if sizes := [*map(int, _TP.findall(text)), *(int(c["tp"]) for c in (found, run.quoted_config) if "tp" in c)]:
            run.quoted_config["tp"] = max(1, *sizes)
        run.quoted_config = {**found, **run.quoted_config}
        if re.search(r"(?i)(?<!without )(?<!no )medusa(?!\w*\.py)", text):
            run.quoted_config["spec_method"] = "medusa"
        if version := log_lines.QUOTED_VERSION.search(text):
            run.quoted_version = run.quoted_version or version[1]
        if told := _DURATION.search(text):
            count, unit = filter(None, told.groups())
            run.told_seconds = max(run.told_seconds, int(count) * (60 if unit.lower() == "min" else 3600))


def _is_only_a_date(text: str) -> bool:
    """Whether the line is the output of `date` or a bare ISO time, and not a log line with a time stamp."""
    return bool(
        re.search(r"\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? |^\W{0,9}20\d\d-\d\d-\d\d[T ][\d:.,+Z-]+\W{0,9}$", text)
    )
