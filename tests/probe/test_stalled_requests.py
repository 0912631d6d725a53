"""The scan of the scheduler's table, on variations that real vLLM would take minutes to show."""

import enum
import time
from types import SimpleNamespace

import pytest

from stallscope_probe.hooks.vllm import helper_thread, stalled_requests
from stallscope_probe.hooks.vllm.stalled_requests import RequestScan
from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import Stage

State = enum.IntEnum("State", "WAITING WAITING_FOR_REMOTE_KVS WAITING_FOR_STREAMING_REQ RUNNING PREEMPTED FINISHED")
ABORTED = SimpleNamespace(name="FINISHED_ABORTED")


class Scheduler:
    max_num_running_reqs = 4

    def __init__(self):
        self.requests, self.kv_cache_manager = {}, SimpleNamespace(usage=0.1)
        self._scan, self._now, self.schedules, self.finished, self.started = RequestScan(), 0, 0, 0, None

    @property
    def running(self):
        return [each for each in self.requests.values() if each.status is State.RUNNING]

    def add(self, name, state=State.WAITING, priority=0):
        counts = {"num_output_tokens": 0, "num_computed_tokens": 0, "num_preemptions": 0}
        self.requests[name] = SimpleNamespace(request_id=name, status=state, priority=priority, **counts)
        return self.requests[name]

    def serves_a_newcomer(self, priority=0):
        self.finished += 1
        self.started = f"new{self.finished}", priority

    def run(self, seconds, each_second=lambda: None, schedules=1):
        for _ in range(seconds):
            each_second()
            self._now, self.schedules = self._now + 10**9, self.schedules + schedules
            found = self._scan.look(self, self._now, self.schedules, self.finished, self.started)
        return (listed(self._scan.unanswered(self._now, []), self._now), *found)


def listed(unanswered, now):
    aside = (request for request in unanswered if request.stage is Stage.SET_ASIDE)
    return [(request.id, request.state, (now - request.since) / 1e9) for request in aside]


def test_a_request_that_newcomers_pass_is_listed():
    scheduler = Scheduler()
    scheduler.add('left"\n')

    found = scheduler.run(8, scheduler.serves_a_newcomer)

    assert found[:2] == ([("left??", "WAITING", 7)], True)


def test_a_long_queue_is_not():
    scheduler = Scheduler()
    for number in range(1000):
        scheduler.add(str(number))

    def serves_the_first():
        scheduler.started = next(iter(scheduler.requests)), 0
        scheduler.finished += bool(scheduler.requests.pop(scheduler.started[0]))
        scheduler.add(f"later{scheduler.finished}")

    assert scheduler.run(30, serves_the_first) == ([], False, 0)


def test_a_start_from_long_ago_overtakes_nobody():
    scheduler = Scheduler()
    scheduler.run(2, scheduler.serves_a_newcomer)
    scheduler.add("waits")

    assert scheduler.run(10) == ([], False, 0)


@pytest.mark.parametrize("reason", ["more urgent", "KV is short", "no seat"])
def test_newcomers_may_pass_for_a_reason(reason):
    scheduler = Scheduler()
    scheduler.add("waits")
    scheduler.kv_cache_manager.usage = 0.6 if reason == "KV is short" else 0.1
    scheduler.max_num_running_reqs = 0 if reason == "no seat" else 4

    assert scheduler.run(10, lambda: scheduler.serves_a_newcomer(-(reason == "more urgent"))) == ([], False, 0)


@pytest.mark.parametrize("state", [State.WAITING_FOR_STREAMING_REQ, State.FINISHED])
def test_a_request_that_waits_for_its_client_or_only_holds_blocks_is_left_alone(state):
    scheduler = Scheduler()
    scheduler.add("idle", state)

    assert scheduler.run(10, scheduler.serves_a_newcomer) == ([], False, 0)


def test_time_counts_only_while_the_scheduler_is_asked():
    scheduler = Scheduler()
    scheduler.add("lost", State.WAITING_FOR_REMOTE_KVS)
    scheduler.run(3)

    found = scheduler.run(60, schedules=0)

    assert found[:2] == ([("lost", "WAITING_FOR_REMOTE_KVS", 2)], False)


def test_a_pause_starts_the_count_anew():
    scheduler = Scheduler()
    scheduler.add("lost", State.WAITING_FOR_REMOTE_KVS)
    scheduler.run(9)
    scheduler.pause_state = SimpleNamespace(name="PAUSED_NEW")

    assert scheduler.run(9) == ([], False, 0)


@pytest.mark.parametrize("beside", ["nothing", "one that decodes", "short ones"])
def test_preempting_is_thrashing_only_if_nothing_gets_further(beside):
    scheduler = Scheduler()
    victim, other = scheduler.add("victim", State.RUNNING), scheduler.add("other", State.RUNNING)

    def preempts():
        victim.num_preemptions += 1
        victim.num_computed_tokens = 64 * (victim.num_preemptions % 2)
        other.num_output_tokens += beside == "one that decodes"
        scheduler.finished += beside == "short ones"

    assert scheduler.run(10, preempts)[2] == (10**9 if beside == "nothing" else 0)


def test_the_end_of_a_stall_excuses_what_the_api_server_still_lists(a_job):
    """The engine counts a request when it takes it up, and the API server only when its answer is complete."""
    engine, scheduler, now = a_job().engines[0], Scheduler(), time.monotonic_ns()
    engine.recorder.scheduler, helper = lambda: scheduler, helper_thread._HelperThread(engine.recorder)

    def look():
        nonlocal now
        engine.recorder.scheduled(0)
        helper._scan_requests(now := now + 10**9, is_held=False)
        return engine.words[layout.OUTCOMES], engine.words[layout.QUEUE_MOVED_AT] == now

    scheduler.add("lost", State.WAITING_FOR_REMOTE_KVS)
    for _ in range(5):
        look()
    scheduler.requests.pop("lost").status = ABORTED
    assert look() == look() == (layout.SOME_UNANSWERED, False)

    stalled_requests.note_start(SimpleNamespace())

    assert [look(), look()] == [(layout.NONE_UNANSWERED, True), (layout.NONE_UNANSWERED, False)]
