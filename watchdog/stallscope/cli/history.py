"""`stallscope history`: a table of the causes of stored incidents."""

import json
import sys
import textwrap
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from stallscope.history import causes, sources
from stallscope.history.causes import Extract, Group
from stallscope.history.sources import Skipped
from stallscope.model.errors import StallscopeError
from stallscope.settings import Settings
from stallscope_exporters import report

_HEADINGS = ("count", "fingerprint", "cause", "first (UTC)", "last (UTC)", "vLLM", "nodes", "GPUs")
_INDENT = " " * len("count  ")
_WIDTH = 110


def run(given: Sequence[str], settings: Settings, *, as_json: bool) -> int:
    """Returns the exit status. A source that cannot be read does not keep the others from being shown."""
    own = settings.state_dir / "incidents"
    found: list[Extract | Skipped] = []
    failed: list[Skipped] = []
    for source in given or [str(own)] * own.exists():
        try:
            found += sources.read(source, settings.token, causes.extract)
        except StallscopeError as error:
            failed.append(Skipped(source, str(error)))
            print(report.plain(f"stallscope: {error}"), file=sys.stderr)
    if failed and len(failed) == max(1, len(given)):
        return 2
    skipped = [file for file in found if isinstance(file, Skipped)]
    for file in skipped:
        print(report.plain(f"stallscope: skipped {file.name}: {file.reason.rstrip('.')}."), file=sys.stderr)
    groups = causes.grouped(extract for extract in found if isinstance(extract, Extract))
    if as_json:
        left_out = [file._asdict() for file in (*failed, *skipped)]
        print(json.dumps({"groups": [asdict(group) for group in groups], "skipped": left_out}, indent=2))
    elif groups:
        print("\n".join(map(report.plain, _table(groups))))
        print(f"To read an incident, run `stallscope explain {'BUNDLE' if given else 'ID'}`.")
    else:
        print(report.plain(f"No incident was found in {', '.join(given) or own}."))
    return 2 if failed or (skipped and not groups) else 0


def _table(groups: Sequence[Group]) -> Iterator[str]:
    heading, *rows = report.aligned([_HEADINGS, *map(_row, groups)])
    yield heading
    for group, row in zip(groups, rows, strict=True):
        notes = [group.summary, f"In common: {'; '.join(group.in_common)}." * bool(group.in_common)]
        yield row
        for note in (*notes, f"Latest incident: {group.incidents[-1]}"):
            yield from textwrap.wrap(
                note, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT, break_on_hyphens=False
            )
        yield ""


def _row(group: Group) -> tuple[str, ...]:
    first, last = (time.strftime("%Y-%m-%d %H:%M", time.gmtime(moment)) for moment in (group.first, group.last))
    versions = ", ".join(group.versions) if len(group.versions) < 3 else f"{group.versions[0]} to {group.versions[-1]}"
    hosts = ", ".join(group.hosts) if len(group.hosts) < 3 else f"{len(group.hosts)} nodes"
    gpus = group.gpus[0][:12] if len(group.gpus) == 1 else f"{len(group.gpus)} GPUs" * bool(group.gpus)
    cause = group.known_bug or str(group.verdict)
    return str(group.count), group.fingerprint, cause, first, last, versions or "-", hosts or "-", gpus or "-"
