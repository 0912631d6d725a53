"""The helper thread: everything that is worth recording and too slow for the hot path."""

import sys
import threading
import time

from stallscope_probe import call_sites, scheduler_output
from stallscope_probe.journal import layout
from stallscope_probe.recorder import Recorder
from stallscope_probe.state import NOTES, SCHEDULER

_TICK_SECONDS = 0.25
_CLOCK_STEP_NS = 2_000_000
_OVERSTAY_NS = 400_000_000
_STACK_EVERY_NS = 1_000_000_000


def start(recorder: Recorder) -> None:
    threading.Thread(target=_Observer(recorder).run, name="stallscope", daemon=True).start()


class _Observer:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._dumped_at = 0
        self._stack_at = 0
        self._requests_since = 0

    def run(self) -> None:
        words = self._recorder.words
        while True:
            words[layout.HEARTBEAT] = now = time.monotonic_ns()
            offset = max(0, time.time_ns() - now)
            if (
                abs(offset - words[layout.WALL_OFFSET]) > _CLOCK_STEP_NS
            ):  # a word that keeps changing unsteadies readings
                words[layout.WALL_OFFSET] = offset
            if SCHEDULER.recorder and self._recorder.scheduler is not None:
                with SCHEDULER.guard():
                    self._count_requests(now)
            progress = words[layout.PROGRESS]
            if NOTES.recorder and now - progress > _OVERSTAY_NS:
                with NOTES.guard():
                    self._take_notes(progress, now)
            time.sleep(_TICK_SECONDS)

    def _take_notes(self, progress: int, now: int) -> None:
        recorder = self._recorder
        if self._dumped_at != progress:
            self._dumped_at = progress
            scheduler_output.dump(recorder)
        if now - self._stack_at > _STACK_EVERY_NS:
            self._stack_at = now
            frames = call_sites.stack(sys._current_frames().get(recorder.thread))
            recorder.journal.set_note("stack", {"at": now, "frames": frames})

    def _count_requests(self, now: int) -> None:
        recorder, words = self._recorder, self._recorder.words
        scheduler = recorder.scheduler()
        requests = 0 if scheduler is None else scheduler_output.unfinished(scheduler)
        self._requests_since = (self._requests_since or now) if requests else 0
        starved_since = max(self._requests_since, recorder.scheduled_at) if requests else 0
        words[layout.REQUESTS] = requests
        words[layout.STARVED_SINCE] = starved_since
        words[layout.OLDEST_REQUEST_MS] = int(1000 * scheduler_output.oldest_age(scheduler)) if requests else 0
        starved = requests and now - starved_since > _OVERSTAY_NS
        words[layout.REMOTE_KV_REQUESTS] = scheduler_output.waiting_for_remote_kv(scheduler) if starved else 0
