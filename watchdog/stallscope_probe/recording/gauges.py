"""The figures that the helper thread keeps up to date, off the hot path."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stallscope_probe.journal import layout
from stallscope_probe.recording.recorder import Recorder

_CLOCK_STEP_NS = 2_000_000


def beat(recorder: Recorder) -> int:
    """Writes the heartbeat, and returns its time."""
    words = recorder.words
    words[layout.HEARTBEAT] = now = time.monotonic_ns()
    offset = max(0, time.time_ns() - now)
    # Only after a real step of the clock: the reader distrusts a journal whose words change as it reads them.
    if abs(offset - words[layout.WALL_OFFSET]) > _CLOCK_STEP_NS:
        words[layout.WALL_OFFSET] = offset
    return now


def last_progress(recorder: Recorder) -> int:
    return recorder.words[layout.PROGRESS]


def set_computed(recorder: Recorder, now: int) -> None:
    recorder.words[layout.COMPUTED_AT] = now


def set_paused(recorder: Recorder, is_paused: bool) -> None:
    recorder.words[layout.PAUSED] = is_paused


def is_occupied(recorder: Recorder) -> bool:
    """It waits for another process, or runs a step or a task itself."""
    return bool(recorder.words[layout.WAIT]) or recorder.is_busy or recorder.has_task


def set_backlog(recorder: Recorder, requests: int, starved_since: int, oldest_seconds: float, remote_kv: int) -> None:
    words = recorder.words
    words[layout.REQUESTS] = requests
    words[layout.STARVED_SINCE] = starved_since
    words[layout.OLDEST_REQUEST_MS] = int(1000 * oldest_seconds)
    words[layout.REMOTE_KV_REQUESTS] = remote_kv


def schedules(recorder: Recorder) -> int:
    return recorder.words[layout.SCHEDULES]


def set_stalled_requests(recorder: Recorder, are_all: bool, thrashing_since: int) -> None:
    words = recorder.words
    if are_all:
        words[layout.NOTHING_TO_RUN_AT] = words[layout.HEARTBEAT]
    words[layout.THRASHING_SINCE] = thrashing_since


class Look(NamedTuple):
    passed: int
    is_awaited: bool


@dataclass
class Watched:
    """One hand-over on a request's way."""

    look: Callable[[], Look | None]
    """It gives None while the hand-over is not in use."""
    thread: int | None = None
    """The one that makes it."""
    passed: int | None = None
    held_since: int = 0


def look_at_hand_overs(recorder: Recorder, now: int) -> int | None:
    """Writes since when each has been held. Returns the thread of the one that has been held the longest."""
    watched = recorder.hand_overs.copy()
    for hand_over, each in watched.items():
        look = each.look()
        if look is None or not look.is_awaited:
            each.held_since = 0
        elif look.passed != each.passed or not each.held_since:
            each.held_since = now
        each.passed = look.passed if look else None
        is_held = 0 < each.held_since < now
        state = each.held_since if is_held else layout.HAND_OVER_MOVES if look else 0
        recorder.words[layout.FIRST_HAND_OVER + hand_over] = state
    held = [(each.held_since, each.thread) for each in watched.values() if each.thread and 0 < each.held_since < now]
    return min(held)[1] if held else None
