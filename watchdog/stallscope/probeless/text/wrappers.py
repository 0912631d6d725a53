"""Takes off what Docker, Kubernetes, Ray, torchrun, log stores, terminals and Markdown put around a line.

Messages are searched for anywhere in a line, so a prefix that says nothing, such as journald's, can stay.
"""

import calendar
import contextlib
import itertools
import json
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from stallscope.model.diagnosis import Quote
from stallscope.probeless.observations import ProcessId
from stallscope.vllm import log_lines, processes

MAX_KEPT = 1 << 16
"""Characters of a line that are looked at."""

JOINED = "\0"
"""Stands where a line was joined to another, to keep the count."""

_MAX_PASTE = 1 << 20
_MAX_QUOTE = 300
_PREFIX_REACH = 400
_HAS_DOCKER_PART = re.compile(r'","stream":"(?<!\\n","stream":")')
_CRI = re.compile(r"(\S+ (stdout|stderr) )([PF]) ?")
_DOCKER = re.compile(r'(\{"log":")(.*)(","stream":"(\w+)".*)')
# Pasted, the escape character becomes U+FFFD, a space or nothing.
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|(?:\ufffd|\^\[|#033|\\x1b|\\033|\\u001b)?\[[0-9][0-9;]{0,11}m")
_PROCESS = re.compile(r"\(((?:[A-Za-z][\w:]{0,60}(?: +rank=\d{1,6})?)?) *pid=(\d{1,9})(?:, *ip=([\w.:]{1,50}))?\)")
_RANK = re.compile(r"\[(rank|default)(\d{1,6})\[?\]:")
_CONTAINER = re.compile(r"\[pod/([^\]]{1,200})\]|([\w.-]{1,100}) +\| |\w{3} +\d\d? [\d:]{8} (\S{1,100}) \S+: ")
_RECORD_START = re.compile(
    r"\s*(?:$|[(\[{]\w|INFO|WARNING|ERROR|DEBUG|Process |Thread |File \"|\S+ \(\S+:\d+\)$)|    "
    r"|[$#] |vllm:[a-z]|(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? \w"
)
_RECORD_OF_A_STACK = re.compile(r'\.py:\d+\)$|^Thread \S+ \(|^Process \d+: |File ".*", line \d')
_LONG_GAP = re.compile(r"\s{33,}")
_ESCAPED_QUOTE = re.compile(r'\\"|""')

_LEVELS = "DEBUG|INFO|WARNING|ERROR|CRITICAL"
_LEVEL = re.compile(rf"\b({_LEVELS})\b(?:[ \d:.-]{{15,30}}\[?(?:\S{{0,200}}/)?(\w+)\.(?:py|rs):\d+\])?")
_HEADER = re.compile(rf"(?:\([\w =]{{1,80}}pid=\d{{1,9}}\) +)?(?:(?:{_LEVELS}) +\d\d-\d\d \d\d:\d\d:\d\d|INFO: +\S)")
_CLOCK = r"(\d\d):(\d\d):(\d\d(?:[.,]\d{1,9})?)"
_OWN_TIME = re.compile(rf"(?:(?<![\d-])([01]\d)-([0-3]\d) +|\[[IWE](\d\d?)(\d\d) +){_CLOCK}")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_STAMP = re.compile(rf"(?:20\d\d[-/](\d\d)[-/](\d\d)[T ]|(?<!\w)([^\W\d]{{3,5}})\.? +(\d\d?)(?:, 20\d\d @)? ){_CLOCK}")
_MONTH_DAYS = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)

# The fields of a record in a log store's JSON, by their last name in lower case.
_TEXT_KEYS = ("log", "message", "msg", "line", "textpayload", "body", "_raw", "text", "content")
_TIME_KEYS = ("timestamp", "time", "ts", "date", "asctime", "_time", "__realtime_timestamp")
_ORIGIN_KEYS = ("pod", "pod_name", "logstreamname", "container_name", "_hostname")
_MAX_DEPTH = 16


class Line(NamedTuple):
    text: str
    source: str
    number: int
    process: ProcessId
    origin: str
    """The container, host or actor that a wrapper names."""
    level: str
    module: str
    """The name of the file that logged it, without its folder and ending."""
    own_time: float | None
    """By vLLM's own clock, in seconds into a leap year."""
    stamp: float | None
    """The same by a wrapper's clock, which may be in another time zone."""
    inner_stamp: float | None
    """A second wrapper's, inside the first."""

    @property
    def quote(self) -> Quote:
        """A prompt and token ids are left out."""
        private = log_lines.REQUEST_TEXT.search(self.text) or log_lines.SCHEDULER_DUMP.search(self.text)
        end = min(private.end(), _MAX_QUOTE) if private else _MAX_QUOTE
        return Quote(self.source, self.number, self.text[:end] + "..." * (len(self.text) > end))


def rejoined(pieces: Iterable[str]) -> Iterator[str]:
    """The same text, in which the lines that a container runtime or a terminal split are whole again."""
    begun: dict[str, str] = {}
    for position, piece in enumerate(pieces):
        whole = piece
        if begun or "out P " in piece or "err P " in piece or _HAS_DOCKER_PART.search(piece):
            lines = piece.split("\n")[:-1]
            # A part may end in a space of its own, but not every line does.
            padding = min(len(line) - len(line.rstrip(" \t")) for line in lines) * (len(lines) > 8)
            whole = "".join(f"{_joined(line[: len(line) - padding], begun)}\n" for line in lines)
        yield _without_hard_wraps(whole) if position == 0 and len(whole) < _MAX_PASTE else whole
    yield "".join(f"{rest}\n" for rest in begun.values())


def _joined(line: str, begun: dict[str, str]) -> str:
    """`begun` holds each stream's unfinished line."""
    if found := _CRI.match(line):
        head, text, tail, stream, is_part = found[1] + "F ", line[found.end() :], "", found[2], found[3] == "P"
    elif found := _DOCKER.match(line):
        head, text, tail, stream, is_part = found[1], found[2], found[3], found[4], not found[2].endswith("\\n")
    else:
        return line
    earlier = begun.pop(stream, "")
    text = earlier + text if len(earlier) < MAX_KEPT else earlier
    if is_part:
        begun[stream] = text
        return JOINED
    return head + text + tail


def _without_hard_wraps(paste: str) -> str:
    """A terminal cuts lines at its width, even in mid-word."""
    lines = [re.sub(r"^│ ?| ?│\s*$", "", line) for line in paste.split("\n")]
    lengths = [len(line.rstrip()) for line in lines]
    width = max(lengths)
    full = [i for i, length in enumerate(lengths[:-1]) if length == width and not _begins_anew(lines[i], lines[i + 1])]
    full = [i for i in full if not lines[i].rstrip().endswith(("%", "."))]  # whole lines may be of one length too
    if not 40 <= width <= 400 or not full or len({line for line in lines if len(line.rstrip()) == width}) < 2:
        return paste
    whole, parts = [], []
    for line, following, length in zip(lines, [*lines[1:], ""], lengths, strict=True):
        parts.append(line[:width].ljust(width))
        is_in_a_list = length == width and following[:1] == "[" and following[:8] != parts[0][:8]
        is_cut = length >= width - 1 and (is_in_a_list or not _begins_anew(parts[0], following))
        if not is_cut:
            whole += ["".join(parts).rstrip(), *[JOINED] * (len(parts) - 1)]
            parts = []
    return "\n".join(whole)


def _begins_anew(line: str, following: str) -> bool:
    """Lines that a wrapper has prefixed begin alike, and two of them may be of one length by chance."""
    return bool(_RECORD_START.match(following)) or following[:2] == line[:2] == "> " or following[:8] == line[:8]


def unwrap(raw: str, source: str, number: int) -> Iterator[Line]:
    """One line of a file holds several of the log if it is a JSON record, or if its line ends were lost."""
    text, stamp, origin, level = _from_json(raw)
    if text.startswith(("'", '"', "b'")) and not log_lines.REQUEST_TEXT.search(text[:_PREFIX_REACH]):
        text = text.replace("\\n", "\n")  # the log was printed as a string
    for part in text.replace("\r", "\n").rstrip("\n").split("\n"):
        plain = _ESCAPED_QUOTE.sub('"', _COLOUR.sub("", part)) if not is_event(part) else part
        # Or a pattern might try each space of a long gap as a start.
        plain = _LONG_GAP.sub(" " * 32, plain.replace("\xa0", " ").replace("\0", ""))
        glued = [header.start() for header in _HEADER.finditer(plain)]
        glued = glued if glued and "%|" in plain[: glued[0]] else glued[1:]  # a progress bar does not end its line
        if glued and log_lines.REQUEST_TEXT.search(plain[: glued[0]]):
            glued = []
        for start, end in itertools.pairwise([0, *glued, len(plain)]):
            line = _parse(plain[start : min(end, start + MAX_KEPT)], source, number)
            line = line._replace(stamp=stamp, inner_stamp=line.stamp) if stamp else line
            yield line._replace(origin=origin or line.origin, level=line.level or level)


def _parse(text: str, source: str, number: int) -> Line:
    head = text[: text.index('{"') if is_event(text) else _PREFIX_REACH]
    # Prefixes nest, and the innermost is the process.
    prefixes = _PROCESS.findall(head) if "pid=" in head else []
    title, pid, _ = prefixes[-1] if prefixes else ("", "", "")
    ranks = dict(_RANK.findall(head)) if "]:" in head else {}
    rank = ranks.get("rank") or ranks.get("default")
    host = next((prefix[2] for prefix in prefixes if prefix[2]), "")
    process = ProcessId(title, int(pid) if pid else None, host, int(rank) if rank else None)

    container = _CONTAINER.match(head)
    actor = " ".join(prefixes[0]) if prefixes and not processes.is_vllms(prefixes[0][0]) else ""
    level, own_time = _LEVEL.search(head), _OWN_TIME.search(head)
    stamps = map(_seconds, _STAMP.finditer(head[: own_time.start()] if own_time else head))
    return Line(
        text.strip().removesuffix("\\n").strip('│`"').strip(),
        source,
        number,
        process,
        origin="".join(container.groups("")) + actor if container else actor,
        level=level[1] if level else "",
        module=level[2] or "" if level else "",
        own_time=own_time and _seconds(own_time),
        stamp=next(stamps, None),
        inner_stamp=next(stamps, None),
    )


def _seconds(found: re.Match[str]) -> float:
    """A month's name in another language counts as January, since only differences matter."""
    name, day, hours, minutes, seconds = filter(None, found.groups())
    month = int(name) - 1 if name.isdecimal() else _MONTHS.index(short) if (short := name.lower()[:3]) in _MONTHS else 0
    days = sum(_MONTH_DAYS[: max(0, month)]) + int(day) - 1
    return ((days * 24 + int(hours)) * 60 + int(minutes)) * 60 + float(seconds.replace(",", "."))


def is_event(text: str) -> bool:
    """Whether this is a line of stallscope's own event log."""
    return '"incident":' in text and '"verdict":' in text and '{"' in text


def _from_json(raw: str) -> tuple[str, float | None, str, str]:
    """The text, time stamp, origin and level of a JSON record. Any other line is its own text."""
    prefix, brace, rest = raw.partition('{"')
    fields: dict[str, Any] = {}
    if rest.rstrip(", \t").endswith("}") and len(prefix) < _PREFIX_REACH and not _LEVEL.search(prefix):
        with contextlib.suppress(ValueError, RecursionError):
            fields = _flattened(json.loads(brace + rest.rstrip(", \t")))
    texts = {key: value for key, value in fields.items() if isinstance(value, str)}
    if not texts or ("incident" in fields and "verdict" in fields):
        return raw, None, "", ""
    of_vllm = (value for value in texts.values() if _is_of_vllm(value[:_PREFIX_REACH]))
    known = itertools.chain(of_vllm, (texts[key] for key in _TEXT_KEYS if key in texts))
    # Under any other key, the text is the value with the most words. JSON without one is part of a command or a config.
    wordiest = max(texts.values(), key=lambda value: value.count(" "))
    if (text := next(known, wordiest if " " in wordiest and not prefix.strip() else None)) is None:
        return raw, None, "", ""
    text = "\n".join(filter(None, [text, texts.get("exc_info")])).encode(errors="replace").decode()
    inner, inner_stamp, inner_origin, level = _from_json(text)  # a log store may hold Docker's JSON as its text
    stamps = (_stamp_of_field(fields[key]) for key in _TIME_KEYS if key in fields)
    origins = (texts[key] for key in _ORIGIN_KEYS if key in texts)
    stamp = inner_stamp or next(filter(None, stamps), None)
    if "processname" in texts and "process" in fields:  # vLLM's own JSON format
        prefix += f"({texts['processname']} pid={fields['process']}) "
    return (
        prefix + inner.rstrip("\n").replace("\n", f"\n{prefix}"),
        stamp,
        inner_origin or next(origins, ""),
        level or texts.get("levelname", ""),
    )


def _is_of_vllm(text: str) -> bool:
    return any(
        sign.search(text) for sign in (_HEADER, _RECORD_OF_A_STACK, log_lines.OTHER_TROUBLE, log_lines.SIZES_DIFFER)
    )


def _flattened(record: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in record.items():
        name = key.lower().lstrip("@").rpartition(".")[2]
        if isinstance(value, dict) and depth < _MAX_DEPTH:
            fields = {**_flattened(value, depth + 1), **fields}
        elif key == "MESSAGE" and isinstance(value, list):  # journald gives a line with colour codes as its bytes
            with contextlib.suppress(TypeError):
                fields[name] = bytes(value).decode(errors="replace")
        else:
            fields[name] = value
    return fields


def _stamp_of_field(value: object) -> float | None:
    """A number counts seconds since 1970, or thousandths, millionths or billionths of them."""
    if epoch := re.fullmatch(r"(\d{10})\.?(\d{0,9})", str(value)):
        date = time.gmtime(int(epoch[1]))
        days = date.tm_yday - 1 + (date.tm_mon > 2 and not calendar.isleap(date.tm_year))
        return days * 86400 + int(epoch[1]) % 86400 + float(f"0.{epoch[2]}0")
    found = _STAMP.search(str(value)[:_PREFIX_REACH])
    return found and _seconds(found)


def records_in(export: object, depth: int = 0) -> Iterator[str]:
    """The records of a log store's export that is one JSON document, each as a line of JSON."""
    match export:
        case [str(stamp), str(text), *_] if stamp.isdecimal():  # Loki's
            yield json.dumps({"time": stamp, "log": text})
        case list(items) if depth < _MAX_DEPTH:
            for item in items:
                yield from records_in(item, depth + 1)
        case dict(record):
            fields = _flattened(record)
            lists = [value for value in fields.values() if isinstance(value, list)]
            has_records = any(isinstance(item, dict | list) or depth == 0 for items in lists for item in items)
            has_text = any(isinstance(fields.get(key), str) for key in _TEXT_KEYS)
            yield from (
                records_in(lists, depth + 1) if has_records and not (has_text and depth) else [json.dumps(record)]
            )
        case str(text):
            yield json.dumps({"log": text})
