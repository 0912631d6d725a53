"""Notes the stacks of all threads, for a sidecar that may not use py-spy, and of asyncio tasks, which py-spy lacks."""

import gc
import itertools
import json
import sys
import threading
from collections.abc import Iterable
from typing import Any

from stallscope_probe.journal import layout
from stallscope_probe.journal.writer import Journal
from stallscope_probe.recording import call_sites
from stallscope_probe.recording.call_sites import Frames

_MAX_TASKS = 128
_MAX_THREADS = 128
_MAX_AWAITS = 64
_ENVELOPE_BYTES = 256
# What `async for` and `anext` await. These objects do not say which generator they run.
_GENERATOR_STEPS = ("async_generator_asend", "async_generator_athrow", "anext_awaitable", "coroutine_wrapper")


def note_threads(journal: Journal, now: int) -> None:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    threads = itertools.islice(frames.items(), _MAX_THREADS)
    _note(journal, "threads", now, ((names.get(ident, "thread"), call_sites.stack(frame)) for ident, frame in threads))


def note_tasks(journal: Journal, now: int, loop: Any) -> None:
    """A request runs in several tasks, and may wait for one that serves all requests. So all tasks are noted.

    A task is named after its coroutine, since its own name may hold a client's text.
    """
    tasks = itertools.islice(sys.modules["asyncio"].all_tasks(loop), _MAX_TASKS)
    stacks = (_awaits(task.get_coro()) for task in tasks)
    _note(journal, "tasks", now, ((stack[-1][0], stack) for stack in stacks if stack))


def _awaits(awaited: Any) -> Frames:
    """Innermost first. `Task.get_stack` gives only the outermost frame of a task that is suspended."""
    frames: Frames = []
    for _ in range(_MAX_AWAITS):
        if type(awaited).__name__ in _GENERATOR_STEPS:
            awaited = next(iter(gc.get_referents(awaited)), None)
            continue
        kinds = (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom"))
        found = ((frame, inner) for name, inner in kinds if (frame := getattr(awaited, name, None)))
        if (link := next(found, None)) is None:
            break
        frames.append(call_sites.describe(link[0]))
        awaited = getattr(awaited, link[1])
    return frames[::-1]


def _note(journal: Journal, note: str, now: int, stacks: Iterable[tuple[str, Frames]]) -> None:
    """Equal stacks are noted once, with their count. Those that do not fit the note's slot are left out."""
    groups: dict[tuple[object, ...], dict[str, Any]] = {}
    for name, frames in stacks:
        groups.setdefault(tuple(frames), {"name": name[:80], "count": 0, "frames": frames})["count"] += 1
    room, kept = layout.NOTES[note][1] - _ENVELOPE_BYTES, []
    for group in groups.values():
        if (size := len(json.dumps(group))) < room:
            room -= size
            kept.append(group)
    journal.set_note(note, {"at": now, "stacks": kept})
