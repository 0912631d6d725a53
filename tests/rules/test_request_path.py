"""A request's way around the steps, on simulated journals."""

import time

import pytest

from stallscope import rules
from stallscope.peers import protocol
from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import HandOver, StepKind
from tests.support.sidecars import SteppedSidecar, later, with_wrong_dtype
from tests.support.simulation import Process
from tests.support.stories import at_rest, beats, gist, independent, loses, watches


@pytest.mark.parametrize(
    ("hand_over", "expected"),
    [
        (HandOver.ACCEPT, ("frontend_stalled", "frontend0")),
        (HandOver.DELIVER, ("frontend_stalled", "frontend0")),
        (HandOver.RECEIVE, ("engine_stalled", "engine0")),
        (HandOver.ADMIT, ("engine_stalled", "engine0")),
        (HandOver.SEND, ("engine_stalled", "engine0")),
    ],
)
def test_a_held_hand_over_is_suspected_and_then_hung(a_job, hand_over, expected):
    job = at_rest(a_job(tp=2))
    assert gist(job, 100) == ("healthy", [])

    watches(job.frontend if expected[1] == "frontend0" else job.engines[0], hand_over, held=True)

    assert [gist(job, after) for after in (1, 6, 61)] == [
        ("healthy", []),
        ("degraded", [expected]),
        ("hung", [expected]),
    ]


def test_a_silent_api_server_is_suspected_and_a_silent_script_is_not(a_job):
    job = at_rest(a_job(tp=2))
    assert gist(job, 61, silent=[job.frontend]) == ("hung", [("frontend_stalled", "frontend0")])

    for hand_over in HandOver:
        job.frontend.words[layout.FIRST_HAND_OVER + hand_over] = 0

    assert gist(job, 61, silent=[job.frontend]) == ("healthy", [])


def test_the_first_reading_after_the_machine_was_paused_suspects_nobody(a_job):
    job = at_rest(a_job(tp=2))
    watches(job.engines[0], HandOver.SEND, held=True)
    for process in job.processes:
        process.vitals = None

    assert job.diagnose(after=300) == ("healthy", [])


def test_a_blocked_loop_that_shows_work_is_not_hung(a_job):
    job = at_rest(a_job(tp=2))
    watches(job.frontend, HandOver.ACCEPT, held=True).is_seen(last_work=time.monotonic() + 50)

    assert gist(job, 61)[0] == "degraded"


def test_one_api_server_of_two_hangs_nothing_and_hides_nothing(a_job):
    job = at_rest(a_job(tp=2))
    watches(Process(job, ["frontend"]), HandOver.ACCEPT, held=True)
    assert gist(job, 61) == ("degraded", [("frontend_stalled", "frontend1")])

    watches(job.engines[0], HandOver.RECEIVE, held=True)

    assert gist(job, 61) == ("hung", [("frontend_stalled", "frontend1"), ("engine_stalled", "engine0")])


def test_requests_wait_through_a_long_step(a_job):
    job = at_rest(a_job(tp=2))
    watches(job.engines[0], HandOver.ADMIT, held=True)
    for rank in job.ranks:
        rank.opens().words[layout.PROGRESS] += 60 * 10**9

    assert gist(job, 61) == ("healthy", [])


def test_a_stop_is_no_stall(a_job):
    job = at_rest(a_job(tp=2))
    watches(job.frontend, HandOver.ACCEPT, HandOver.COORDINATE, held=True).marks("signal")

    assert gist(job, 61) == ("healthy", [])


@pytest.mark.parametrize(("replicas", "status"), [("idle", "hung"), ("busy", "degraded"), ("independent", "degraded")])
def test_a_dead_coordinator_hangs_only_replicas_that_it_must_wake(a_job, replicas, status):
    job = a_job(dp=2, has_groups=replicas != "independent")
    watches(job.frontend, HandOver.COORDINATE, held=True)
    job.ranks[0].words[layout.PROGRESS] += 60 * 10**9 * (replicas == "busy")

    assert gist(job, 61) == (status, [("frontend_stalled", "coordinator0")])


def test_a_coordinator_that_was_seen_down_just_after_ranks_began_to_wait_is_the_culprit(a_job):
    job = a_job(dp=2)
    watches(job.frontend, HandOver.COORDINATE, held=True)
    job.ranks[1].dp_step(StepKind.REAL).waits()
    job.ranks[1].words[layout.WAIT_SINCE] -= 10**9
    job.ranks[0].words[layout.PROGRESS] -= 10**9

    assert gist(job, 4.2) == ("degraded", [("frontend_stalled", "coordinator0")])


@pytest.mark.parametrize(
    ("backlog", "status", "verdict"),
    [
        ({"requests": 1, "lost": 1}, "degraded", "request_stalled"),
        ({"requests": 9, "lost": 3, "last_token": 70}, "degraded", "request_stalled"),
        ({"requests": 3, "lost": 3, "last_token": 30}, "degraded", "request_stalled"),
        ({"requests": 3, "lost": 3}, "hung", "request_stalled"),
        ({"requests": 2, "lost": 1, "last_alone": 70}, "degraded", "request_stalled"),  # one has only just come
        ({"requests": 2, "lost": 1}, "hung", "engine_stalled"),
    ],
)
def test_lost_requests_are_a_hang_only_if_no_other_is_served(a_job, backlog, status, verdict):
    job = at_rest(a_job(tp=2))
    loses(job.engines[0], **backlog)

    found, (first, *_) = gist(job, 71)

    assert (found, first) == (status, (verdict, "engine0"))


def test_all_of_it_reaches_another_node(a_job):
    job = at_rest(a_job(tp=2))
    loses(watches(job.engines[0], HandOver.SEND, held=True), requests=1, lost=1)
    job.ranks[0].recorder.begin_rpc("sync_weights")
    sent = job.scene().now.by_name

    body = b'{"age":0,' + protocol.reading("id", 0, False, [[sent["engine0"], sent["rank0"]]])[1:]
    [run] = protocol.Reading.model_validate_json(body).runs
    engine, rank = (protocol.as_remote(each, "peer", 100, 0, 0) for each in run)

    assert engine.hand_overs == {"receive": None, "admit": None, "send": sent["engine0"].held_since("send") + 100}
    assert (engine.outcomes.unanswered[0].id, rank.rpc) == ("r0", "sync_weights")
    assert engine.backlog.nothing_to_run_at == sent["engine0"].backlog.nothing_to_run_at + 100


def test_each_independent_replica_answers_for_itself(a_job):
    job = independent(a_job)
    sidecar = SteppedSidecar(job)
    job.engines[1].words[layout.STARVED_SINCE] = time.monotonic_ns()
    job.engines[1].words[layout.REQUESTS] = 1
    job.ranks[1].recorder.empty_step()
    beats(job, 6)

    with later(6):
        [finding] = sidecar.step()["findings"]
        answers = [sidecar.http.get(f"/health/vllm?replica={number}").json() for number in (0, 1, 7)]
        metrics = sidecar.http.get("/metrics").text

    assert finding["summary"].endswith("This holds up only replica 1.")
    assert [each["status"] for each in answers] == ["healthy", "degraded", "unknown"]
    assert answers[2]["replicas"] == [0, 1]
    assert 'stallscope_replica_status{deployment="tiny",replica="1",status="degraded"} 1' in metrics
    assert sidecar.http.get("/health/vllm?replica=first").status_code == 422


def test_a_blocked_api_server_holds_up_every_replica(a_job):
    job = independent(a_job)
    watches(job.frontend, HandOver.ACCEPT, held=True)
    beats(job, 61)

    assert rules.assess(job.scene(61)).replicas == dict.fromkeys((0, 1), ("hung", False, True))


def test_replicas_in_lockstep_share_their_fate(a_job):
    job = with_wrong_dtype(a_job(tp=2, dp=2))

    assert rules.assess(job.scene()).replicas == dict.fromkeys((0, 1), ("degraded", False, True))
