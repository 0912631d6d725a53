"""Picks the lines of a log that are worth reading, and puts them in the order of their times.

People save logs newest first, give rotated files in any order, and paste pieces of them. vLLM stamps most of its lines,
but uvicorn's lines and raw tracebacks have no time, and keep their place behind the line before them.
"""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from stallscope.probeless.observations import DAY
from stallscope.probeless.text import wrappers
from stallscope.probeless.text.wrappers import Line
from stallscope.vllm import log_lines

WHOLE_LINES = 4000
"""This many lines at each end of a file are all read."""
MAX_PICKED = 16 << 20
"""Characters that are kept of the lines between the ends."""
_CONTEXT = 6000
_STATISTICS_AROUND = 8
_LEAST_COST = 200
_VARYING = b"0123456789abcdef"
_ROTATION = re.compile(r"(?:\.(\d{1,3})|[._-](20\d\d[\dT_.:-]{4,20}?))?(\.log|\.txt)?(?:\.(?:gz|xz|bz2|zst))?$")
_LEAP_DAY, _YEAR = 59 * DAY, 366 * DAY
_JITTER_SECONDS = 5
_LEAST_ZONE_SECONDS = 900


class LogFile(NamedTuple):
    name: str
    lines: list[Line]
    is_shortened: bool
    """It has more lines of interest than are kept, so some in its middle were dropped."""


class Timeline(NamedTuple):
    lines: list[tuple[float, bool, Line]]
    """Each with its time in seconds, and whether that time is its own or that of the line before it."""
    is_ordered: bool
    """The times show which way the file runs, so the place of a line without a time can be trusted too."""
    scattered: frozenset[float]
    """If the lines were in no order at all: the seconds in which nothing shows which of two lines came first."""


def pick_lines(name: str, pieces: Iterable[str]) -> LogFile:
    head: list[tuple[int, str]] = []
    tail: list[tuple[int, str]] = []
    middle: list[tuple[int, list[tuple[int, str]]]] = []
    first, total, is_shortened = 1, 0, False
    for piece in filter(None, wrappers.rejoined(pieces)):
        count = piece.count("\n")
        if first <= WHOLE_LINES and sum(len(text) for _, text in head) < MAX_PICKED / 4:
            head += enumerate(piece.split("\n", WHOLE_LINES - first + 1)[:-1], first)
        last = piece.rsplit("\n", WHOLE_LINES + 1)[-WHOLE_LINES - 1 : -1]
        tail = [*tail, *enumerate(last, first + count - len(last))][-WHOLE_LINES:]
        while len(tail) > len(last) and sum(len(text) for _, text in tail) > MAX_PICKED / 4:
            tail = tail[-max(len(last), len(tail) // 2) :]
        picked = list(itertools.islice(_around_keywords(piece, first), MAX_PICKED // _LEAST_COST // 2))
        middle.append((sum(max(_LEAST_COST, len(text)) for _, text in picked), picked))
        total += middle[-1][0]
        while total > MAX_PICKED and len(middle) > 2:
            total, is_shortened = total - middle.pop(len(middle) // 2)[0], True
        first += count
    kept = dict(itertools.chain(head, *(picked for _, picked in middle), tail))
    raw = ((number, text) for number, text in sorted(kept.items()) if text != wrappers.JOINED)
    lines = [line for number, text in raw for line in wrappers.unwrap(text, name, number)]
    outer = [line.stamp for line in lines if line.stamp is not None and line.inner_stamp is not None]
    if len(outer) > 1 and max(outer) - min(outer) < _JITTER_SECONDS:  # a saved log was printed again, as in a CI job
        lines = [line._replace(stamp=line.inner_stamp) for line in lines] if len(outer) > len(lines) / 4 else lines
    return LogFile(name, lines, is_shortened)


def _around_keywords(piece: str, number: int) -> Iterator[tuple[int, str]]:
    """The numbered lines around each keyword, and the nearest statistics on either side of those."""
    # Lines that differ only in their numbers fall together here, which leaves little to search for each keyword.
    shapes = b"\n".join(set(piece.encode().translate(None, _VARYING).split(b"\n")))
    keywords = (word for pattern in log_lines.PATTERNS if not pattern.is_routine for word, _ in pattern.wordings)
    spans = [(len(piece), len(piece))]
    for keyword in keywords:
        position = piece.find(keyword) if keyword.encode().translate(None, _VARYING) in shapes else -1
        while position >= 0:
            spans.append((max(0, position - _CONTEXT), position + 2 * _CONTEXT))
            position = piece.find(keyword, position + _CONTEXT)
    done = 0
    for span_start, span_end in sorted(spans):
        for start, end in [*_statistics_between(piece, done, span_start), (span_start, span_end)]:
            first = max(done, piece.rfind("\n", done, start) + 1)
            last = piece.index("\n", min(end, len(piece) - 1))
            if first <= last:
                number += piece.count("\n", done, first)
                yield from enumerate(piece[first:last].split("\n"), number)
                number, done = number + piece.count("\n", first, last) + 1, last + 1


def _statistics_between(piece: str, start: int, end: int) -> list[tuple[int, int]]:
    found = set()
    for _ in range(_STATISTICS_AROUND):
        if (first := piece.find(log_lines.STATISTICS_OPENING, start, end)) < 0:
            break
        start, end = first + 1, piece.rfind(log_lines.STATISTICS_OPENING, start, end)
        found |= {first, end}
    # The requests after the last of them may show a stall.
    return [(position, position + _CONTEXT * (position == max(found))) for position in sorted(found)]


def rotated_sets(files: Iterable[LogFile]) -> list[list[LogFile]]:
    """Groups `v.log`, `v.log.1`, `v.1.log` and `v.log-20260102.gz`, each group with its oldest file first."""
    sets = collections.defaultdict(list)
    for file in files:
        ending = _ROTATION.search(file.name)
        assert ending is not None
        age = (-int(ending[1] or 0), re.sub(r"\D", "", ending[2] or "9"))
        sets[file.name[: ending.start()].removesuffix(".log").removesuffix(".txt")].append((age, file))
    return [[file for _, file in sorted(aged, key=lambda pair: pair[0])] for aged in sets.values()]


def in_order(files: Sequence[LogFile]) -> Timeline:
    is_stamped = all(_is_stamped(file.lines) for file in files)
    lines: list[Line] = []
    is_ordered = True
    for file in files:
        forwards, is_sure = _forwards(file.lines)
        lines, is_ordered = [*lines, *forwards], is_ordered and is_sure
    if is_stamped:
        stamps = _filled(_across_years([line.stamp for line in lines]))
        lines = [line for _, line in sorted(zip(stamps, lines, strict=True), key=lambda pair: pair[0])]
    times = _times(lines)
    timed = list(zip(_filled(times), (time is not None for time in times), lines, strict=True))
    steps = [after - before for before, after in itertools.pairwise(_filled(times)) if after != before]
    is_shuffled = not is_stamped and sum(step < -_JITTER_SECONDS for step in steps) >= max(3, len(steps) / 10)
    runs = collections.Counter(time for time, _ in itertools.groupby(_filled(times)))
    scattered = frozenset(time for time, count in runs.items() if is_shuffled and count > 1)
    is_ordered &= not is_shuffled
    if not is_stamped:
        # Processes that share a stream are a little out of step, and their lines stay as they were written.
        jitter = _JITTER_SECONDS * is_ordered
        keys = _filled(times)
        for i in range(1, len(keys)):
            keys[i] = keys[i - 1] if 0 < keys[i - 1] - keys[i] <= jitter else keys[i]
        timed = [entry for _, entry in sorted(zip(keys, timed, strict=True), key=lambda pair: pair[0])]
    return Timeline(timed, is_ordered or is_stamped, scattered)


def _is_stamped(lines: Sequence[Line]) -> bool:
    """Whether a wrapper has put a time on the lines, by which they can be sorted."""
    stamps = [line.stamp for line in lines if line.stamp is not None]
    return len(set(stamps)) > 1 and all(line.stamp is not None for line in lines if line.own_time is not None)


def _forwards(lines: list[Line]) -> tuple[list[Line], bool]:
    """The lines of one file with the oldest first, and whether its times leave no doubt of that."""
    is_stamped = _is_stamped(lines)
    timed = [
        (i, time) for i, line in enumerate(lines) if (time := line.stamp if is_stamped else line.own_time) is not None
    ]
    steps = [after - before for (_, before), (_, after) in itertools.pairwise(timed)]
    # A step of days may lead to another start, another file or another year, and so is no reason to turn the file.
    rises, falls = sum(step > 0 for step in steps), sum(-DAY < step < 0 for step in steps)
    if falls > rises:
        first, end = (timed[0][0], timed[-1][0] + 1) if is_stamped else (0, len(lines))
        lines = [*lines[:first], *reversed(lines[first:end]), *lines[end:]]
    return lines, max(rises, falls) > 3 * min(rises, falls)


def _times(lines: Sequence[Line]) -> list[float | None]:
    """By vLLM's clock. A wrapper's stamp is moved to that clock, by the nearest earlier line that has both."""
    own, stamps = _across_years([line.own_time for line in lines]), _across_years([line.stamp for line in lines])
    offsets = [None if time is None or stamp is None else time - stamp for time, stamp in zip(own, stamps, strict=True)]
    hosts = collections.Counter(line.process.host for line in lines if line.own_time is not None)
    main_host = max(hosts, key=hosts.__getitem__, default="")
    trusts_stamps = not hosts or any(offset is not None for offset in offsets)
    times: list[float | None] = []
    last = None
    for line, time, stamp, offset in zip(lines, own, stamps, _filled(offsets), strict=True):
        if time is None:
            is_usable = stamp is not None and (trusts_stamps or " HTTP/" in line.text)
            times.append(stamp + offset if stamp is not None and is_usable else None)
        elif line.process.host == main_host:
            times.append(last := time)
        else:  # Ray relays the lines of other hosts, which may be in another time zone
            times.append(time if last is None or abs(time - last) < _LEAST_ZONE_SECONDS else None)
    return times


def _across_years(times: Sequence[float | None]) -> list[float | None]:
    """Logs have no year. It counts as a leap year only if they show its 29 February."""
    missing = DAY * all(time is None or not 0 <= time - _LEAP_DAY < DAY for time in times)
    found: list[float | None] = []
    years, last = 0, None
    for time in times:
        if time is None:
            found.append(None)
            continue
        step, last = 0 if last is None else time - last, time
        years += (step < -_YEAR / 2) - (step > _YEAR - 31 * DAY)
        found.append(time - missing * (time > _LEAP_DAY) + years * (_YEAR - missing))
    return found


def _filled(values: Sequence[float | None]) -> list[float]:
    """Each None becomes the value before it, or at the beginning the first value."""
    last = next((value for value in values if value is not None), 0.0)
    return [last := last if value is None else value for value in values]
