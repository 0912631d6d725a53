"""The figures that the helper thread keeps up to date, off the hot path."""

import time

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


def set_backlog(recorder: Recorder, requests: int, starved_since: int, oldest_seconds: float, remote_kv: int) -> None:
    words = recorder.words
    words[layout.REQUESTS] = requests
    words[layout.STARVED_SINCE] = starved_since
    words[layout.OLDEST_REQUEST_MS] = int(1000 * oldest_seconds)
    words[layout.REMOTE_KV_REQUESTS] = remote_kv
