"""The table of statuses for requests that get no answer, on simulated journals. Times count from the test's start."""

import time

import pytest

from stallscope import rules
from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import HandOver, RequestKind, Stage
from stallscope_probe.recording import ledger
from stallscope_probe.recording.ledger import SECOND, Ledger, Unanswered, Way
from tests.support.sidecars import SteppedSidecar, later
from tests.support.simulation import Process
from tests.support.stories import at_rest, beats, independent, watches

CHAT = "/v1/chat/completions"
HEALTHY = ("healthy", True, [])


class Counter:
    """Does for one process what its probe's helper thread does."""

    def __init__(self, process, route=CHAT):
        self._recorder, self._route, self._start = process.recorder, route, time.monotonic_ns()
        self._ledger, self._waiting, self.more = Ledger(), [], {}
        ledger.set_engines(self._recorder, int(bool(route)))

    def at(self, seconds):
        return self._start + int(seconds * SECOND)

    def gets(self, *arrivals, timeout=None, kind=RequestKind.ORDINARY, stage=Stage.PREPARING):
        for arrived in arrivals:
            request = Unanswered(Way(kind, self._route), stage, self.at(arrived), self.at(arrived), id=f"r{arrived}")
            if timeout:
                self._ledger.give_up(request._replace(given_up=self.at(arrived + timeout)))
            else:
                self._waiting.append(request)
        return self

    def answers(self, arrived, kind=RequestKind.ORDINARY):
        self._ledger.answer(Way(kind, self._route), self.at(arrived))
        ledger.set_served(self._recorder, self.at(arrived), 0)
        return self

    def publish(self, seconds):
        ledger.publish(self._recorder, self._ledger.unanswered(self._waiting, self.at(seconds)), **self.more)


def assessed(job, seconds, *counters):
    for counter in counters:
        counter.publish(seconds)
    beats(job, seconds)
    return rules.assess(job.scene(seconds))


def state(job, seconds, *counters):
    found = assessed(job, seconds, *counters)
    return found.status, found.state.is_ready, [(str(finding.verdict), *finding.culprits) for finding in found.findings]


def unanswered(status, is_ready, culprit="frontend0"):
    return status, is_ready, [("requests_unanswered", culprit)]


@pytest.fixture
def job(a_job):
    return at_rest(a_job(tp=2))


@pytest.fixture
def server(job):
    Counter(job.engines[0], route="").publish(0)
    return Counter(job.frontend)


def test_ordinary_requests_in_a_row_drain_and_then_hang(job, server):
    server.gets(0, 1, 2)

    assert [state(job, seconds, server) for seconds in (4, 6, 61)] == [
        HEALTHY,
        unanswered("degraded", False),
        unanswered("hung", False),
    ]
    assert assessed(job, 6, server).canary == "chat"


def test_two_lost_requests_say_nothing_about_the_next(job, server):
    assert state(job, 100, server.gets(0, 1)) == unanswered("degraded", True)


def test_stuck_requests_do_not_drain_a_server_that_answers_others(job, server):
    assert state(job, 100, server.gets(0, 1, 2, 3).answers(50)) == unanswered("degraded", True)


@pytest.mark.parametrize("kind", [RequestKind.GRAMMAR, RequestKind.MEDIA, RequestKind.LARGE, RequestKind.TOOL])
def test_one_special_kind_never_drains_and_calls_for_no_canary(job, server, kind):
    server.gets(*range(20), kind=kind)

    assert state(job, 100, server) == unanswered("degraded", True)
    assert assessed(job, 100, server).canary is None


def test_short_timeouts_do_not_hide_an_outage(job, server):
    assert state(job, 7, server.gets(*(n / 2 for n in range(14)), timeout=0.4)) == unanswered("degraded", False)


def test_a_burst_of_clients_that_leave_early_is_no_outage(job, server):
    assert state(job, 30, server.gets(*(n / 10 for n in range(20)), timeout=1)) == HEALTHY


def test_clients_that_leave_during_a_short_prefill_are_no_outage(job, server):
    server.gets(*range(10), timeout=0.5, stage=Stage.IN_ENGINE)
    assert state(job, 10, server) == unanswered("degraded", False)

    ledger.set_served(job.engines[0].recorder, server.at(9.2), 0)

    assert state(job, 10, server) == HEALTHY


def test_two_clients_that_left_long_ago_do_not_make_a_fresh_request_overdue(job, server):
    assert state(job, 31, server.gets(0, 1, timeout=1).gets(30)) == HEALTHY


def test_the_whole_episode_is_one_incident_and_one_outage(job, server):
    sidecar, other = SteppedSidecar(job), Counter(watches(Process(job, ["frontend"]), HandOver.ACCEPT))

    def seen(seconds):
        assessed(job, seconds, server, other)
        with later(seconds):
            sidecar.step_until_stored()
            is_ready = sidecar.http.get("/ready").status_code == 200
        [incident] = sidecar.incidents.summaries()
        return is_ready, incident.down_since is not None, incident.closed is not None

    server.gets(0, 10, 20, timeout=10)
    assert [seen(31), seen(41)] == [(False, True, False), (True, True, False)]

    job.warm().warm()
    other.gets(42, timeout=10)
    assert seen(53) == (False, True, False)

    server.answers(54)
    other.answers(54)
    assert seen(55) == (True, False, True)


def test_a_drained_server_becomes_ready_without_traffic_and_the_finding_goes_on(job, server):
    server.gets(0, 10, 20, timeout=10)
    assert [state(job, seconds, server) for seconds in (31, 41)] == [
        unanswered("degraded", False),
        unanswered("degraded", True),
    ]

    server.gets(80)
    assert [state(job, seconds, server) for seconds in (81, 95)] == [
        unanswered("degraded", True),
        unanswered("hung", False),
    ]


@pytest.mark.parametrize("is_answered", [True, False])
def test_the_finding_ends_with_an_answer_or_after_a_quiet_minute(job, server, is_answered):
    server.gets(0, 10, 20, timeout=10)

    assert (state(job, 32, server.answers(31)) if is_answered else state(job, 91, server)) == HEALTHY


def test_a_blocked_pool_keeps_a_server_drained_without_traffic(job, server):
    server.gets(0, 10, 20, timeout=10).more = {"blocked_pool": {"thread": "tokenizer", "since": server.at(1) / SECOND}}

    assert state(job, 70, server) == unanswered("hung", False)
    assert "Its thread tokenizer is stuck in one job" in assessed(job, 70, server).findings[0].summary


def test_one_api_server_of_two_does_not_drain(job, server):
    other = Counter(watches(Process(job, ["frontend"]), HandOver.ACCEPT)).answers(3)

    assert state(job, 70, server.gets(0, 1, 2), other) == unanswered("degraded", True)


@pytest.mark.parametrize("word", [layout.QUEUE_MOVED_AT, layout.ENGINE_HELD_AT])
@pytest.mark.parametrize("timeout", [None, 20])
def test_a_queue_a_prefill_or_a_long_step_excuses_requests_without_a_token(job, server, word, timeout):
    server.gets(0, 1, 2, stage=Stage.IN_ENGINE, timeout=timeout)
    assert state(job, 23, server) == unanswered("degraded", False)

    job.engines[0].words[word] = server.at(20)

    assert state(job, 23, server) == HEALTHY


def test_an_engine_that_is_held_without_a_sign_of_work_excuses_nothing(job, server):
    job.engines[0].words[layout.ENGINE_HELD_AT] = server.at(20)

    assert state(job, 20, server.gets(0, 1, 2, stage=Stage.IN_ENGINE)) == unanswered("degraded", False)


def test_a_rule_that_knows_why_speaks_alone(job, server):
    watches(job.engines[0], HandOver.RECEIVE, held=True)

    assert state(job, 20, server.gets(0, 1, 2, stage=Stage.IN_ENGINE))[2] == [("engine_stalled", "engine0")]


def test_a_replica_is_not_blamed_for_requests_that_another_holds(a_job):
    job = independent(a_job)
    engines = [Counter(engine, route="") for engine in job.engines]
    server = Counter(job.frontend).gets(0, 1, 2, stage=Stage.IN_ENGINE)
    ledger.set_engines(job.frontend.recorder, 2)
    watches(job.engines[1], HandOver.RECEIVE, held=True)

    replicas = assessed(job, 20, server, *engines).replicas

    assert [replica.is_ready for replica in replicas.values()] == [True, False]


def test_without_an_api_server_the_engine_counts_and_says_what_it_cannot_see(a_job):
    job = a_job(tp=2).warm()
    for rank in job.ranks:
        rank.awaits("rpc")
    job.engines[0].recorder.scheduled(0)
    engine = Counter(job.engines[0], route="").gets(0, 4, 8, timeout=4, stage=Stage.IN_ENGINE)

    assert state(job, 13, engine) == unanswered("degraded", False, "engine0")
    assert [spot.code for spot in assessed(job, 13, engine).blind_spots] == ["counted_at_engine"]


@pytest.mark.parametrize("timeout", [None, 2, 10])
@pytest.mark.parametrize(("kind", "is_ready"), [(RequestKind.GRAMMAR, True), (RequestKind.REMOTE_KV, False)])
def test_a_stuck_grammar_never_drains_and_lost_kv_does(job, server, kind, is_ready, timeout):
    engine = Counter(job.engines[0], route="").gets(0, 10, 20, timeout=timeout, kind=kind, stage=Stage.SET_ASIDE)
    server.gets(0, 10, 20, timeout=timeout, stage=Stage.IN_ENGINE)  # it need not know their kind

    assert state(job, 31, server, engine) == ("degraded", is_ready, [("request_stalled", "engine0")])
    assert assessed(job, 31, server, engine).canary is None


def test_a_client_that_retries_a_stuck_grammar_keeps_one_finding_while_others_are_served(job, server):
    engine = Counter(job.engines[0], route="")
    for attempt in range(9):
        engine.gets(13 * attempt, timeout=10, kind=RequestKind.GRAMMAR, stage=Stage.SET_ASIDE)
        engine.answers(13 * attempt + 11)
        assert state(job, 13 * attempt + 12, engine) == ("degraded", True, [("request_stalled", "engine0")])

    assert state(job, 120, engine.answers(119, RequestKind.GRAMMAR)) == HEALTHY
