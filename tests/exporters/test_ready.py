"""`/ready` drains a server whose new requests would hang, and no other."""

import socket
import time

import pytest

from stallscope import rules
from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import HandOver, Phase
from tests.support.sidecars import SteppedSidecar, later, with_wrong_dtype
from tests.support.simulation import Process
from tests.support.stories import at_rest, beats, hung, independent, loses, out_of_step, stalled, stopped, watches


def ready(sidecar, after=0, query=""):
    for job in sidecar.jobs:
        beats(job, after)
    with later(after):
        diagnosis = sidecar.step()
        answer = sidecar.http.get(f"/ready{query}")
        if not query and (deployments := diagnosis["deployments"]):
            assert diagnosis["ready"] == (answer.status_code == 200)
            metrics = sidecar.http.get("/metrics").text
            assert all(f'_ready{{deployment="{d["name"]}"}} {d["ready"]:d}' in metrics for d in deployments)
        return answer.status_code, diagnosis["status"]


def test_a_stall_drains_until_the_ranks_move(a_job):
    sidecar = SteppedSidecar(job := stalled(a_job(tp=2)))
    assert [ready(sidecar, after) for after in (3, 6)] == [(200, "healthy"), (503, "degraded")]
    assert 'stallscope_ready{deployment="tiny"} 0' in sidecar.http.get("/metrics").text

    job.ranks[1].issue(site="embedding").awaits("rpc")
    job.ranks[0].awaits("rpc")

    assert ready(sidecar, 6) == (200, "healthy")


@pytest.mark.parametrize(("state", "expected"), [("stopped", [True, False]), ("running", [True, True])])
def test_a_stopped_rank_drains_before_it_is_suspected(a_job, state, expected):
    job = stalled(a_job(tp=2))
    job.ranks[1].is_seen(state)

    assert [rules.assess(job.scene(after)).state.is_ready for after in (0.5, 2)] == expected


def test_ranks_that_exchanged_different_tensors_are_drained_though_they_run_on(a_job):
    assert ready(SteppedSidecar(with_wrong_dtype(a_job(tp=2)).warm()), 2) == (503, "degraded")


def test_replicas_that_serve_on_out_of_step_are_not_drained(a_job):
    assert ready(SteppedSidecar(out_of_step(a_job(dp=2))), 2) == (200, "degraded")


def test_it_stays_ready_when_nothing_can_be_seen(tmp_path):
    sidecar = SteppedSidecar(folder=tmp_path / "empty")

    assert ready(sidecar) == ready(sidecar, query="?deployment=tiny&replica=1") == (200, "unknown")


def test_an_api_server_whose_engines_are_out_of_sight_is_ready_once_it_listens(a_job):
    sidecar = SteppedSidecar(job := a_job(dp=0))
    job.frontend.journal.add_fact("identity", port=8000)
    assert ready(sidecar) == (503, "starting")

    job.frontend.journal.add_fact("identity", has_listened=True)

    assert ready(sidecar, 100) == (200, "unknown")


def test_a_stuck_sidecar_says_unknown_and_ready_everywhere(a_job):
    sidecar = SteppedSidecar(hung(a_job(tp=2).warm()))
    assert ready(sidecar, 2) == (503, "hung")

    with later(60):
        assert sidecar.http.get("/ready").json() == {"ready": True, "status": "unknown"}
        assert sidecar.health() == (200, "unknown")
        assert 'stallscope_ready{deployment="tiny"} 1' in sidecar.http.get("/metrics").text
        assert sidecar.http.get("/diagnose").json()["deployments"][0]["ready"]


@pytest.mark.parametrize("route", ["/ready", "/health/vllm"])
@pytest.mark.parametrize("query", ["deployment=typo", "replica=1", "deployment=tiny&replica=-1"])
def test_what_does_not_exist_is_not_found(a_job, route, query):
    sidecar = SteppedSidecar(a_job(tp=2).warm())
    sidecar.step()

    assert [sidecar.http.request(method, f"{route}?{query}").status_code for method in ("GET", "OPTIONS")] == [404, 404]


@pytest.mark.parametrize("story", [at_rest, lambda job: hung(job.warm())], ids=["idle", "hung"])
def test_a_server_that_is_stopped_is_not_ready(a_job, story):
    sidecar = SteppedSidecar(job := story(a_job(tp=2)))
    ready(sidecar, 2)

    job.frontend.marks("signal")
    assert ready(sidecar, 2)[0] == 503
    stopped(job)
    assert ready(sidecar, 2)[0] == 503


def test_a_stopped_neighbour_does_not_drain_the_node(a_job):
    sidecar = SteppedSidecar(at_rest(a_job(tp=2)), stopped(a_job(name="other")))

    assert [ready(sidecar, 0, query)[0] for query in ("", "?deployment=other")] == [200, 503]


def test_a_stopped_server_stays_drained_until_something_listens_on_its_port(a_job):
    sidecar = SteppedSidecar(job := a_job(tp=2).warm())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        job.frontend.journal.add_fact("identity", port=address[1], has_listened=True)
        assert ready(sidecar) == (200, "healthy")
    stopped(job)

    for after, status in ((2, "healthy"), (700, "unknown")):  # its journals go after ten minutes
        with later(after):
            assert (sidecar.step()["status"], sidecar.http.get("/ready").status_code) == (status, 503)
        with socket.create_server(address), later(after + 2):  # it was started again, without the probe
            assert (sidecar.step()["status"], sidecar.http.get("/ready").status_code) == ("unknown", 200)


def test_one_lost_request_drains_nothing(a_job):
    job = at_rest(a_job(tp=2))
    loses(job.engines[0], requests=9, lost=1, last_token=70)

    assert ready(SteppedSidecar(job), 71) == (200, "degraded")


def test_one_blocked_api_server_of_two_drains_nothing(a_job):
    job = at_rest(a_job(tp=2))
    watches(Process(job, ["frontend"]), HandOver.ACCEPT, held=True)

    beats(job, 6)

    assert rules.assess(job.scene(6)).state == ("degraded", True, False)


def test_only_the_stalled_replica_is_drained(a_job):
    sidecar = SteppedSidecar(job := independent(a_job))
    job.engines[1].words[layout.STARVED_SINCE] = time.monotonic_ns()
    job.engines[1].words[layout.REQUESTS] = 1
    job.ranks[1].recorder.empty_step()

    assert [ready(sidecar, 6, f"?replica={number}")[0] for number in (0, 1, 7)] == [200, 503, 404]


def test_a_start_is_not_ready_until_its_api_server_listens(a_job):
    sidecar = SteppedSidecar(job := a_job(tp=2))
    job.frontend.journal.add_fact("identity", port=8000)
    job.ranks[0].recorder.enter_phase(Phase.LOADING)
    assert ready(sidecar) == (503, "starting")
    job.ranks[0].recorder.enter_phase(Phase.SERVING)
    assert ready(sidecar)[0] == 503
    watches(job.frontend, HandOver.ACCEPT)  # uvicorn runs the app's start-up
    assert ready(sidecar, 45)[0] == 503

    job.frontend.journal.add_fact("identity", has_listened=True)

    assert ready(sidecar) == (200, "healthy")
    assert [sidecar.http.request(method, "/ready").status_code for method in ("HEAD", "OPTIONS")] == [200, 200]
