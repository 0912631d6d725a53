"""The forms in which people save a log. Each takes its lines, and returns the files by name, in the order given."""

import csv
import io
import json
import random
import re
from datetime import datetime, timedelta, timezone

_OWN_TIME = re.compile(r"[A-Z] (\d\d-\d\d \d\d:\d\d:\d\d)|\[[EW](\d\d?)(\d\d \d\d:\d\d:\d\d)")
_JOURNAL_TIME = re.compile(r"^\w{3} \d\d (\d\d:\d\d:\d\d)")


def stamped(lines):
    """Each line with the time that a log store gives it: in another zone, and later than the line before."""
    times, last = [], None
    for line in lines:
        if found := _OWN_TIME.search(line):
            text = found[1] or f"{found[2]}-{found[3]}"
            last = datetime.strptime(f"2028-{text}", "%Y-%m-%d %H:%M:%S").replace(tzinfo=timezone.utc)
        elif last and (found := _JOURNAL_TIME.match(line)):
            last = datetime.combine(last.date(), datetime.strptime(found[1], "%H:%M:%S").timetz(), timezone.utc)
        times.append(last)
    first = next(filter(None, times), datetime(2028, 3, 4, tzinfo=timezone.utc))
    return [((time or first) + timedelta(hours=-7, microseconds=n), lines[n]) for n, time in enumerate(times)]


def _text(lines):
    return "".join(f"{line}\n" for line in lines)


def _iso(time):
    return time.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _nanoseconds(time):
    return f"{int(time.timestamp())}{time.microsecond:06}000"


def _newest_first(template):
    return lambda lines: {"v.log": _text(template(time, line) for time, line in reversed(stamped(lines)))}


def _document(build):
    return lambda lines: {"v.json": json.dumps(build(stamped(lines)[::-1]), indent=1)}


def _halves(lines):
    return _text(lines[: len(lines) // 2]), _text(lines[len(lines) // 2 :])


def _rotated(old_name):
    return lambda lines: {"v.log": _halves(lines)[1], old_name: _halves(lines)[0]}


def _csv(lines):
    file = io.StringIO()
    csv.writer(file).writerows([("Time", "Line"), *((_iso(time), line) for time, line in reversed(stamped(lines)))])
    return {"v.csv": file.getvalue()}


def _shuffled(lines, seed=0):
    return random.Random(seed).sample(lines, len(lines))


def _journal_record(time, line):
    message = list(line.encode()) if "\x1b" in line else line
    return json.dumps({"__CURSOR": "s=1", "__REALTIME_TIMESTAMP": _nanoseconds(time)[:-3], "MESSAGE": message})


# These keep all that is needed to restore the order.
FAITHFUL = {
    "tac": lambda lines: {"v.log": _text(reversed(lines))},
    "journalctl -r": _newest_first(lambda time, line: f"{time:%b %d %H:%M:%S} gpu7 vllm[93]: {line}"),
    "journalctl -r -o json": _newest_first(_journal_record),
    "logcli": _newest_first(lambda time, line: f'{_iso(time)} {{stream="stderr"}} {line}'),
    "Loki's JSON lines": _newest_first(lambda time, line: json.dumps({"line": line, "timestamp": _iso(time)})),
    "JSON with another key": _newest_first(lambda time, line: json.dumps({"ts": _iso(time), "a": {"out": f"{line} "}})),
    "Loki's API": _document(
        lambda rows: {"data": {"result": [{"stream": {"pod": "v"}, "values": [[_nanoseconds(t), s] for t, s in rows]}]}}
    ),
    "OpenTelemetry": lambda lines: {
        "v.json": json.dumps(
            {"resourceLogs": [{"scopeLogs": [{"logRecords": [{"body": {"stringValue": s}} for s in lines]}]}]}
        )
    },
    "gcloud": _document(lambda rows: [{"insertId": "x", "textPayload": s, "timestamp": _iso(t)} for t, s in rows]),
    "CloudWatch": _document(
        lambda rows: {"events": [{"timestamp": int(_nanoseconds(t)[:-6]), "message": s} for t, s in rows[::-1]]}
    ),
    "Elasticsearch": _document(
        lambda rows: {"hits": {"hits": [{"_source": {"@timestamp": _iso(t), "log": s}, "sort": [1]} for t, s in rows]}}
    ),
    "CSV": _csv,
    "rotated": _rotated("v.log.1"),
    "rotated by date": _rotated("v.log-20280304"),
    "copytruncate": lambda lines: {"v.log": "\0" * 70000 + _text(lines)},
    "stamped and shuffled": lambda lines: {"v.log": _text(_shuffled([f"{_iso(t)} {s}" for t, s in stamped(lines)]))},
}

# These lose something, so they may give less.
LOSSY = {
    "sorted": lambda lines: {"v.log": _text(sorted(lines))},
    "sorted backwards": lambda lines: {"v.log": _text(sorted(set(lines), reverse=True))},
    **{f"shuffled {seed}": lambda lines, seed=seed: {"v.log": _text(_shuffled(lines, seed))} for seed in range(4)},
    "the newer part first": lambda lines: {"v.log": "".join(_halves(lines)[::-1])},
    "two files with other names": lambda lines: dict(zip(("b.log", "a.log"), _halves(lines)[::-1], strict=True)),
    "uvicorn's lines apart": lambda lines: {
        "out.log": _text(line for line in lines if "INFO:  " not in line),
        "err.log": _text(line for line in lines if "INFO:  " in line),
    },
    "cut at column 100": lambda lines: {"v.log": _text(line[:100] for line in lines)},
    "cut at column 160": lambda lines: {"v.log": _text(line[:160] for line in lines)},
    "wrapped at column 50": lambda lines: {"v.log": _text(s[i : i + 50] for s in lines for i in range(0, len(s), 50))},
    "JSON with a message of its own": lambda lines: {
        "v.log": _text(json.dumps({"message": "a b", "data": s}) for s in lines)
    },
    "on one line": lambda lines: {"v.log": " ".join(lines)},
    "as a Python string": lambda lines: {"v.log": repr(_text(lines))},
    "in one JSON string": lambda lines: {"v.json": json.dumps({"logs": _text(lines)})},
    "pretty JSON records": lambda lines: {"v.json": _text(json.dumps({"log": line}, indent=2) for line in lines)},
    "without vLLM's times": lambda lines: {"v.log": _text(re.sub(r" \d\d-\d\d [\d:]{8}", "", line) for line in lines)},
    "backwards without times": lambda lines: {"v.log": re.sub(r"[\d-]{5} [\d:]{8}", "", _text(reversed(lines)))},
}


def saved(folder, files):
    """Writes the files that are not empty, and returns their paths."""
    files = {folder / name: text for name, text in files.items() if text.strip()}
    for path, text in files.items():
        path.write_text(text)
    return list(files)
