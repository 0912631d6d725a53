"""`/ready` drains a server whose new requests would hang, and no other."""

import time

import pytest

from stallscope import rules
from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import HandOver, Phase
from tests.support.sidecars import SteppedSidecar, later, with_wrong_dtype
from tests.support.simulation import Process
from tests.support.stories import at_rest, beats, hung, independent, loses, stalled, watches


def ready(sidecar, after=0, query=""):
    for job in sidecar.jobs:
        beats(job, after)
    with later(after):
        status = sidecar.step()["status"]
        return sidecar.http.get(f"/ready{query}").status_code, status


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


def test_a_mismatch_drains_only_if_it_hangs(a_job):
    sidecar = SteppedSidecar(with_wrong_dtype(a_job(tp=2, name="harmless")).warm(), hung(a_job(tp=2).warm()))

    assert [ready(sidecar, 2, f"?deployment={name}")[0] for name in ("harmless", "tiny")] == [200, 503]


def test_it_stays_ready_when_nothing_can_be_seen(a_job, tmp_path):
    assert ready(SteppedSidecar(folder=tmp_path / "empty")) == (200, "unknown")
    sidecar = SteppedSidecar(hung(a_job(tp=2).warm()))
    assert ready(sidecar, 2, "?deployment=typo")[0] == 200

    with later(60):  # its last reading is stale
        assert sidecar.http.get("/ready").status_code == 200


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

    assert [ready(sidecar, 6, f"?replica={number}")[0] for number in (0, 1, 7)] == [200, 503, 200]


def test_a_start_is_not_ready_until_its_api_server_listens(a_job):
    sidecar = SteppedSidecar(job := a_job(tp=2))
    job.frontend.journal.add_fact("identity", port=8000)
    job.ranks[0].recorder.enter_phase(Phase.LOADING)
    assert ready(sidecar) == (503, "starting")
    job.ranks[0].recorder.enter_phase(Phase.SERVING)
    assert ready(sidecar)[0] == 503

    job.frontend.journal.add_fact("identity", has_listened=True)

    assert ready(sidecar) == (200, "healthy")
    assert [sidecar.http.request(method, "/ready").status_code for method in ("HEAD", "OPTIONS")] == [200, 200]
