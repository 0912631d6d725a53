"""The orders that the sidecar gives. The API server's acknowledgements are written here, as its probe would."""

import time
from unittest import mock

import pytest

from stallscope_probe.journal.layout import HandOver
from stallscope_probe.journal.orders import OrderFile
from tests.support.processes import until
from tests.support.sidecars import SteppedSidecar, later, watch, with_wrong_dtype
from tests.support.stories import beats, hung, out_of_step, stalled, watches


@pytest.fixture(autouse=True)
def _no_wait_for_the_scheduler_output(monkeypatch):
    monkeypatch.setattr("stallscope.evidence.gather._OUTPUT_WAIT_SECONDS", 0)


def acknowledge(job, **state):
    watches(job.frontend, HandOver.ACCEPT)
    job.frontend.journal.add_fact("identity", rescue={"routes": True, "has_order": True, **state})
    return job


def rescuing(job):
    """It gives orders and never kills, so that the orders can be read at leisure."""
    sidecar = SteppedSidecar(job, on_hang="rescue")
    sidecar.terminator.consider = lambda *args, **kwargs: None
    return sidecar


def order_after(sidecar, job, seconds=0):
    beats(job, seconds)
    with (
        later(seconds),
        mock.patch.object(sidecar._reader, "_vitals", {p.journal.name: p.vitals for p in job.processes}),
    ):
        diagnosis = sidecar.step_until_stored()
    return OrderFile(str(job.folder), job.frontend.journal.name).read(), diagnosis


def acts(order):
    return {name: value for name, value in order._asdict().items() if value and name not in ("tp_groups", "has_spare")}


def replicas(a_job, count=2):
    """Dense replicas with TP=2, which share no group."""
    job = a_job(tp=2, dp=count, has_groups=False)
    for number in range(count):
        for rank in (pair := job.ranks[2 * number : 2 * number + 2]):
            rank.join("tp", pair, f"tp{number}")
    for rank in job.warm().ranks:
        rank.awaits("rpc")
    return acknowledge(job)


def test_a_healthy_server_is_only_told_which_ranks_to_compare(a_job):
    job = replicas(a_job)

    order, diagnosis = order_after(rescuing(job), job)

    assert (acts(order), order.has_spare, diagnosis["status"]) == ({}, True, "healthy")
    assert [(replica, [ring[0] for ring in rings]) for replica, rings in order.tp_groups] == [
        (0, [rank.journal.name for rank in job.ranks[:2]]),
        (1, [rank.journal.name for rank in job.ranks[2:]]),
    ]


def test_a_sidecar_that_stops_withdraws_its_orders(a_job):
    job = replicas(a_job)
    sidecar = rescuing(job)
    assert order_after(sidecar, job)[0]

    with job.locks():
        sidecar.stop()

    assert list(job.folder.glob("*.orders")) == []


def test_a_sidecar_with_another_setting_gives_no_order(a_job):
    job = hung(acknowledge(a_job(tp=2).warm(), has_order=False))

    assert order_after(SteppedSidecar(job), job, 2)[0] is None


def test_a_suspected_stall_only_drains(a_job):
    job = stalled(acknowledge(a_job(tp=2)))

    order, diagnosis = order_after(rescuing(job), job, 6)

    assert (acts(order), diagnosis["status"]) == ({"drains": True}, "degraded")


def test_tokens_count_as_wrong_from_the_opening_of_the_step_in_which_the_ranks_diverged(a_job):
    job = acknowledge(a_job(tp=2).warm())
    before = time.monotonic_ns()
    job.ranks[1].opens()
    after = time.monotonic_ns()
    job.ranks[1].forward().gathers().waits()
    job.ranks[0].opens().forward().opens().issue(site="embedding").waits()

    order, _ = order_after(rescuing(job), job)

    [(replica, since)] = order.wrong_since
    assert (order.fails, replica) == (True, 0)
    assert before <= since <= after


def test_a_tp_group_that_serves_on_after_a_mismatch_still_fails_its_requests(a_job):
    job = with_wrong_dtype(acknowledge(a_job(tp=2))).warm([1] * 6)

    order, diagnosis = order_after(rescuing(job), job)

    assert (diagnosis["findings"][0]["outlived"], order.fails, order.tp_groups) == (True, True, [])


def test_replicas_in_lockstep_that_serve_on_out_of_step_are_left_alone(a_job):
    job = out_of_step(acknowledge(a_job(dp=2)))

    order, diagnosis = order_after(rescuing(job), job)

    assert (diagnosis["findings"][0]["outlived"], acts(order), order.has_spare) == (True, {}, False)


def test_a_suspected_replica_is_left_and_the_server_stays_ready(a_job):
    job = stalled(replicas(a_job))
    for rank in job.ranks[2:]:
        rank.awaits("rpc")

    order, diagnosis = order_after(rescuing(job), job, 6)

    assert acts(order) == {"avoid": [0], "leave": [0]}
    assert (diagnosis["status"], diagnosis["ready"], diagnosis["deployments"][0]["unready_replicas"]) == (
        "degraded",
        True,
        [0],
    )


@pytest.mark.parametrize("state", [{"routes": False}, {"has_order": False}])
def test_a_server_that_does_not_route_around_a_hung_replica_is_not_called_ready(a_job, state):
    job = hung(acknowledge(replicas(a_job), **state))

    order, diagnosis = order_after(rescuing(job), job, 2)

    assert (diagnosis["status"], diagnosis["ready"], order.lose) == ("hung", False, [])
    assert order.fails == ("routes" in state)


def test_a_lost_replicas_proof_is_forgotten_and_the_next_fault_is_a_new_incident(a_job):
    job = hung(replicas(a_job))
    sidecar = rescuing(job)
    order, _ = order_after(sidecar, job, 2)
    assert (order.lose, order.leave, order.fails, order.has_spare) == ([0], [0], False, False)

    acknowledge(job, lost=[0])
    for process in (job.engines[0], *job.ranks[:2]):
        process.dies()

    for judge in (sidecar, rescuing(job)):
        order, diagnosis = order_after(judge, job, 3)
        assert (diagnosis["status"], diagnosis["ready"], diagnosis["findings"]) == ("degraded", True, [])
        assert acts(order) == {"lose": [0]}
    assert [bool(incident.closed) for incident in sidecar.incidents.summaries()] == [True]

    job.ranks[2].opens().issue(site="embedding").waits()
    job.ranks[3].opens()
    order, diagnosis = order_after(sidecar, job, 9)
    assert (acts(order), diagnosis["findings"][0]["culprits"]) == ({"drains": True, "lose": [0]}, ["rank3"])
    assert len(sidecar.incidents.summaries()) == 2


def test_the_kill_waits_until_the_api_server_has_failed_its_requests(start, monkeypatch):
    monkeypatch.setattr("stallscope.watch.recovery._ORDER_SECONDS", 3600)
    job = hung(acknowledge(start()))
    sidecar = SteppedSidecar(folder=job.folder, on_hang="rescue")

    watch(sidecar)
    assert job.holders.living() == job.processes
    acknowledge(job, fails=True)
    watch(sidecar)

    until(lambda: not job.holders.living())


def test_without_an_api_server_that_takes_orders_it_says_so_and_still_kills(start, caplog):
    job = start()
    sidecar = SteppedSidecar(folder=job.folder, on_hang="rescue")
    sidecar.step()

    watch(sidecar, 6)
    assert "falls back to terminate-confirmed. Set STALLSCOPE_ON_HANG=rescue for vLLM too" in caplog.text
    hung(job)
    watch(sidecar, 8)

    until(lambda: not job.holders.living())
