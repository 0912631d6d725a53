"""The helper thread: everything that is worth recording and too slow for the hot path."""

import sys
import threading
import time

from stallscope_probe import autostart, from_sidecar
from stallscope_probe.hooks.vllm import outcomes, recent_outputs, scheduler_output, stalled_requests
from stallscope_probe.journal.layout import HandOver, Phase
from stallscope_probe.recording import all_stacks, call_sites, gauges, ledger
from stallscope_probe.recording.computing import ComputingCheck
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import NOTES, REQUESTS, SCHEDULER

_TICK_SECONDS = 0.25
_OVERSTAY_NS = 400_000_000
_STACK_EVERY_NS = 1_000_000_000
_SCAN_EVERY_NS = 700_000_000
_FROZEN_NS = 3_000_000_000


def start(recorder: Recorder) -> None:
    threading.Thread(target=_HelperThread(recorder).run, name="stallscope", daemon=True).start()
    autostart.begin(recorder)


class _HelperThread:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._messages = from_sidecar.Messages(recorder.journal)
        self._dumped_at = 0
        self._stack_at = 0
        self._requests_since = self._counted_at = 0
        self._starving_from = self._excused_ns = 0
        self._computing = ComputingCheck()
        self._scan, self._scanned_at = stalled_requests.RequestScan(), 0

    def run(self) -> None:
        while not self._recorder.is_closed:
            now = gauges.beat(self._recorder)
            if SCHEDULER.recorder and self._recorder.scheduler is not None:
                with SCHEDULER.guard():
                    self._count_requests(now)
            held_thread = None
            if REQUESTS.recorder:
                with REQUESTS.guard():
                    held_thread = gauges.look_at_hand_overs(self._recorder, now)
                    self._scan_requests(now, is_held=held_thread is not None)
                    if count := outcomes.of(self._recorder):
                        count.look(now)
                        held_thread = held_thread or count.pools.busy_thread
            if NOTES.recorder:
                with NOTES.guard():
                    self._take_notes(now, held_thread)
            self._messages.look()
            time.sleep(_TICK_SECONDS)

    def _take_notes(self, now: int, held_thread: int | None) -> None:
        recorder, progress = self._recorder, gauges.last_progress(self._recorder)
        overstays = now - progress > _OVERSTAY_NS
        is_starting = recorder.phase < Phase.SERVING and not recorder.hand_overs.get(HandOver.ACCEPT)
        moves_data = is_starting and self._computing.has_moved_data()
        if (self._computing.has_computed(recorder.thread) or moves_data) and overstays:
            gauges.set_computed(recorder, now)
        recent_outputs.of(recorder).look()
        if overstays and self._dumped_at != progress:
            self._dumped_at = progress
            recent_outputs.of(recorder).dump()
        if (overstays or held_thread) and now - self._stack_at > _STACK_EVERY_NS:
            self._stack_at = now
            frames = call_sites.stack(sys._current_frames().get(held_thread or recorder.thread))
            recorder.journal.set_note("stack", {"at": now, "frames": frames})
            self._note_all_stacks(now, is_held=held_thread is not None)

    def _note_all_stacks(self, now: int, *, is_held: bool) -> None:
        """An API server makes no steps, so it always overstays. It must not pay for these while it serves."""
        count = outcomes.of(self._recorder)
        if count is None or is_held or count.has_suspects:
            all_stacks.note_threads(self._recorder.journal, now)
        if count and (is_held or count.has_suspects):
            all_stacks.note_tasks(self._recorder.journal, now, count.loop)

    def _scan_requests(self, now: int, *, is_held: bool) -> None:
        recorder = self._recorder
        if recorder.scheduler is None or now - self._scanned_at <= _SCAN_EVERY_NS:
            return
        scheduler, scan = recorder.scheduler(), self._scan
        counts = gauges.schedules(recorder), recorder.finished_requests
        gauges.set_stalled_requests(recorder, *scan.look(scheduler, now, *counts, recorder.started_request))
        unanswered = scan.unanswered(now, stalled_requests.take_started_kinds())
        was_frozen = now - self._scanned_at > _FROZEN_NS
        overstays = gauges.is_occupied(recorder) and now - gauges.last_progress(recorder) > _OVERSTAY_NS
        works_off_queue = scan.has_queue and recorder.scheduled_at > self._scanned_at
        ledger.set_excuses(
            recorder,
            now,
            queue_moves=works_off_queue or scan.has_cleared or scheduler_output.is_paused(scheduler),
            is_held=is_held or was_frozen or overstays or scan.is_neglected,
        )
        ledger.publish(recorder, unanswered)  # after the excuses, so that no reading finds neither
        ledger.set_served(recorder, scan.served_arrival, 0)
        self._scanned_at = now

    def _count_requests(self, now: int) -> None:
        recorder = self._recorder
        scheduler = recorder.scheduler()
        requests = 0 if scheduler is None else scheduler_output.unfinished(scheduler)
        self._requests_since = (self._requests_since or now) if requests else 0
        starved_since = self._starved_since(now) if requests else 0
        self._counted_at = now
        oldest = scheduler_output.oldest_age(scheduler) if requests else 0
        is_starved = requests and now - starved_since > _OVERSTAY_NS
        remote_kv = scheduler_output.waiting_for_remote_kv(scheduler) if is_starved else 0
        gauges.set_backlog(recorder, requests, starved_since, oldest, remote_kv)
        gauges.set_paused(recorder, scheduler_output.is_paused(scheduler))

    def _starved_since(self, now: int) -> int:
        """Time in one long step or RPC does not count, since the scheduler is not asked meanwhile."""
        recorder = self._recorder
        if (start := max(self._requests_since, recorder.scheduled_at)) != self._starving_from:
            self._starving_from, self._excused_ns = start, 0
        elif gauges.is_occupied(recorder) and now - gauges.last_progress(recorder) > _OVERSTAY_NS:
            self._excused_ns += now - self._counted_at
        return start + self._excused_ns
