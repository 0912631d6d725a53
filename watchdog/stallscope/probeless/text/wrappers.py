"""Takes off what Docker, Kubernetes, Ray, torchrun, terminals and Markdown put around a line.

Messages are searched for anywhere in a line, so a prefix that says nothing, such as journald's, can stay.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stallscope.probeless.observations import ProcessId

MAX_KEPT = 1 << 16
"""Characters of a line that are looked at."""

JOINED = "\0"
"""Stands where a line was joined to another, to keep the count."""

_MAX_PASTE = 1 << 20
_HAS_DOCKER_PART = re.compile(r'","stream":"(?<!\\n","stream":")')
_CRI = re.compile(r"(\S+ (stdout|stderr) )([PF]) ?")
_DOCKER = re.compile(r'(\{"log":")(.*)(","stream":"(\w+)".*)')
# Pasted, the escape character becomes U+FFFD, a space or nothing.
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|(?:\ufffd|\^\[|#033|\\x1b|\\033|\\u001b)?\[[0-9][0-9;]{0,11}m")
_PROCESS = re.compile(r"\(((?:[A-Za-z][\w:]{0,60}(?: +rank=\d{1,6})?)?) *pid=(\d{1,9})(?:, *ip=([\w.:]{1,50}))?\)")
_RANK = re.compile(r"\[(rank|default)(\d{1,6})\[?\]:")
_TIME = re.compile(r"(?<!\d)(?:(\d\d)-(\d\d) +|\[[IWE](\d\d?)(\d\d) +)(\d\d):(\d\d):(\d\d)")
_RECORD_START = re.compile(r"\s*(?:$|[(\[{]\w|INFO|WARNING|ERROR|DEBUG|Process |Thread |File \"|\S+ \(\S+:\d+\)$)|    ")
_PREFIX_REACH = 400
_STAMP = re.compile(r"[ T](\d\d):(\d\d):(\d\d)")
_LONG_GAP = re.compile(r"\s{33,}")
_MONTH_DAYS = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)


class Line(NamedTuple):
    text: str
    process: ProcessId
    seconds: float | None
    """By vLLM's own clock, into a leap year."""
    stamp: float | None = None
    """The seconds of the day by a wrapper's clock, which also stamps the lines that vLLM does not."""


def rejoined(pieces: Iterable[str]) -> Iterator[str]:
    """With the lines that a wrapper split made whole."""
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
    if not 40 <= width <= 400 or not full or sum(length == width for length in lengths) < 2:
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


def unwrap(raw: str) -> Line:
    text = raw
    if raw.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            record = json.loads(raw)
            text = next((each for key in ("log", "message", "MESSAGE") if type(each := record.get(key)) is str), raw)
            text = text.encode(errors="replace").decode()  # JSON can spell half a character
    text = _COLOUR.sub("", text[:MAX_KEPT]).replace("\xa0", " ").replace("\0", "")
    text = _LONG_GAP.sub(" " * 32, text)  # or a pattern might try each of its spaces as a start
    head = text[:_PREFIX_REACH]
    # Prefixes nest, and the innermost is the process.
    processes = _PROCESS.findall(head) if "pid=" in head else []
    title, pid, _ = processes[-1] if processes else ("", "", "")
    ranks = dict(_RANK.findall(head)) if "]:" in head else {}
    rank = ranks.get("rank") or ranks.get("default")
    host = next((each[2] for each in processes if each[2]), "")
    process_id = ProcessId(title, int(pid) if pid else None, host, int(rank) if rank else None)
    own_time = _TIME.search(head)
    return Line(
        text.strip().strip("│`").strip(), process_id, _seconds(own_time) if own_time else None, _stamp(head, own_time)
    )


def _stamp(head: str, own: re.Match[str] | None) -> float | None:
    stamps = _STAMP.findall(head[: own.start()] if own and re.search(r"[A-Z] +$", head[: own.start()]) else head)
    return (int(stamps[-1][0]) * 60 + int(stamps[-1][1])) * 60 + int(stamps[-1][2]) if stamps else None


def _seconds(found: re.Match[str]) -> float:
    """By vLLM's own clock, since a wrapper's may differ from it by hours."""
    month, day, hours, minutes, seconds = (int(each) for each in found.groups() if each)
    return (((sum(_MONTH_DAYS[: max(0, month - 1)]) + day - 1) * 24 + hours) * 60 + minutes) * 60 + seconds
