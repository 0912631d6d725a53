import time

import pytest

from stallscope import rules
from stallscope.rules.verdicts import straggler
from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import Phase, StepKind
from tests.support.simulation import findings_of

# V0's ranks do not mark their steps alike, so there the waits are all that there is to go by.
WAITS_ALONE = {"runner": "v0"}


def in_a_step(job):
    job.engines[0].writes("rpc").awaits("reply0")
    for rank in job.ranks:
        rank.reads("rpc").opens().forward()
    return job


def skipped_gather(job):
    in_a_step(job.warm())
    job.ranks[0].gathers().waits()
    job.ranks[1].awaits("rpc")
    return job


def test_a_rank_that_left_its_step_without_the_gather_closes_a_cycle(a_job):
    status, [finding] = skipped_gather(a_job(tp=2, **WAITS_ALONE)).diagnose(after=1.5)

    assert (status, finding.verdict, finding.confidence) == ("hung", "deadlock", "proved")
    assert (finding.culprits, finding.waiting) == (("rank1",), ("rank0", "engine0"))
    assert "rank0 waits for rank1 in all-gather 24 of group tp; rank1 waits for engine0" in finding.summary


def test_a_rank_that_waits_in_a_gather_of_its_own_is_the_culprit(a_job):
    job = in_a_step(a_job(tp=2, **WAITS_ALONE).warm())
    job.ranks[0].gathers().issue("all_gather", site="extra").waits()
    job.ranks[1].gathers().awaits("rpc")

    assert job.cause() == ("deadlock", ["rank0"])


def test_one_reading_proves_no_deadlock(a_job):
    assert findings_of(skipped_gather(a_job(tp=2, **WAITS_ALONE)).scene(after=1)) == []


def test_a_message_that_has_been_begun_breaks_the_cycle(a_job):
    job = skipped_gather(a_job(tp=2, **WAITS_ALONE))
    job.engines[0].writes("rpc").awaits("reply0")

    assert job.diagnose()[1] == []


def test_an_engine_that_only_polls_is_not_blocked(a_job):
    job = skipped_gather(a_job(tp=2, **WAITS_ALONE))
    job.engines[0].words[layout.WAIT] |= layout.WAIT_MAY_RETURN

    assert job.diagnose()[1] == []


def test_a_long_step_under_async_scheduling_is_no_deadlock(a_job):
    job = in_a_step(a_job(tp=2))
    job.ranks[0].channels["reply"].promise()
    for rank in job.ranks:
        rank.awaits("rpc")

    assert job.diagnose(after=4) == ("healthy", [])
    assert [finding.confidence for finding in job.diagnose(after=100)[1]] == ["suspected"]


def test_a_lost_reply_blames_the_worker_that_owed_it(a_job):
    job = in_a_step(a_job(tp=2))
    for rank in job.ranks:
        rank.awaits("rpc")

    assert job.cause() == ("deadlock", ["rank0"])


def test_a_deadlock_is_still_explained_after_the_timeout_has_ended_everything(a_job):
    job = skipped_gather(a_job(tp=2, **WAITS_ALONE))
    time.sleep(0.25)
    job.engines[0].raises("TimeoutError").marks("teardown")
    job.ranks[1].recorder.break_wait()
    job.ranks[1].runs().marks("exit")
    for process in job.processes[1:]:
        process.dies()
    job.frontend.marks("teardown").dies()

    status, findings = job.diagnose()

    assert status == "crashed"
    assert [finding.verdict for finding in findings] == ["deadlock", "rank_failed"]
    assert findings[0].culprits == ("rank1",)


def test_an_idle_server_is_healthy_for_ever(a_job):
    job = a_job(tp=2).warm()
    for rank in job.ranks:
        rank.awaits("rpc")

    assert job.diagnose(after=1e6) == ("healthy", [])


def stuck_rank(job):
    in_a_step(job.warm())
    for rank in job.ranks[:-1]:
        rank.gathers().waits()
    job.ranks[-1].words[layout.BUSY] = 1
    return job


def test_peers_that_wait_for_a_busy_rank_suspect_it_and_only_it(a_job):
    job = stuck_rank(a_job(tp=4))
    assert job.diagnose(after=4) == ("healthy", [])

    status, [finding] = job.diagnose(after=6)

    assert (status, finding.verdict, finding.confidence) == ("degraded", "rank_stalled", "suspected")
    assert (finding.culprits, finding.waiting) == (("rank3",), ("rank0", "rank1", "rank2", "engine0"))


def test_a_suspicion_is_hung_only_without_signs_of_work(a_job):
    job = stuck_rank(a_job(tp=2))
    job.ranks[1].is_seen(last_work=time.monotonic() + 100)
    assert job.diagnose(after=120)[0] == "degraded"
    assert job.diagnose(after=161)[0] == "hung"


def test_a_rank_frozen_inside_an_operation_that_all_began_is_the_one_named(a_job):
    job = in_a_step(a_job(tp=2))
    job.ranks[0].waits().is_seen()
    job.ranks[1].waits().is_seen("stopped")

    assert job.cause(after=6) == ("rank_stalled", ["rank1"])


def test_a_rank_that_is_missing_and_idle_is_suspected_rather_than_its_idle_engine(a_job):
    job = in_a_step(a_job(tp=2, **WAITS_ALONE).warm())
    job.ranks[1].gathers().waits()
    job.ranks[0].writes("reply").awaits("rpc")
    job.engines[0].reads("reply0")

    assert job.cause(after=6) == ("rank_stalled", ["rank0"])


def test_an_engine_that_gives_its_replica_no_step_is_named(a_job):
    job = a_job(dp=2)
    job.ranks[0].dp_step(layout.StepKind.REAL).waits()
    job.ranks[1].awaits("rpc")

    assert job.cause(after=6) == ("rank_stalled", ["engine1"])


def test_a_timeout_blames_the_rank_that_was_waited_for(a_job):
    job = stuck_rank(a_job(tp=2))
    job.engines[0].raises("TimeoutError").marks("teardown")
    for process in job.processes[1:]:
        process.dies()

    assert job.cause() == ("rank_failed", ["rank1"])


@pytest.mark.parametrize("remote_kv", [0, 5])
def test_requests_that_get_no_token_stall_the_engine(a_job, remote_kv):
    job = a_job()
    words = job.engines[0].words
    words[layout.REQUESTS], words[layout.REMOTE_KV_REQUESTS] = 9, remote_kv
    words[layout.STARVED_SINCE] = time.monotonic_ns()
    assert job.diagnose(after=4) == ("healthy", [])

    [finding] = job.diagnose(after=6)[1]

    assert (finding.verdict, finding.culprits) == ("engine_stalled", ("engine0",))
    assert ("5 of them wait for remote KV" in finding.summary) == bool(remote_kv)
    job.ranks[0].recorder.enter_phase(Phase.SLEEPING)
    assert job.diagnose(after=6) == ("healthy", [])


@pytest.mark.parametrize("following", ["empty", "dummy"])
def test_starvation_counts_from_the_end_of_a_long_step(a_job, following):
    job = a_job()
    engine, worker = job.engines[0].is_seen(), job.ranks[0].opens()
    engine.words[layout.REQUESTS], engine.words[layout.STARVED_SINCE] = 1, max(1, time.monotonic_ns() - 70 * 10**9)
    go_on = worker.recorder.empty_step if following == "empty" else lambda: worker.opens(StepKind.DUMMY)
    go_on()
    left = worker.words[layout.LEFT_REAL_STEP]
    go_on()

    assert worker.words[layout.LEFT_REAL_STEP] == left
    assert job.diagnose(after=1) == ("healthy", [])
    assert job.cause(after=6) == ("engine_stalled", ["engine0"])
    assert [job.diagnose(after=seconds)[0] for seconds in (6, 61)] == ["degraded", "hung"]


@pytest.mark.parametrize(("late", "expected"), [([1], [("straggler", ("rank1",))]), ([0, 1], [])])
def test_a_straggler_is_last_steadily_and_not_by_turns(a_job, late, expected):
    job, arrivals = a_job(tp=2), []
    for reading in range(30):
        slow = late[reading % len(late)]
        job.ranks[1 - slow].issue()
        arrivals += (each._replace(taken=each.taken - 6) for each in straggler.arrivals(job.scene(after=0.05).now))
        job.ranks[slow].issue()

    scene = job.scene(arrivals=tuple(arrivals))

    assert [(finding.verdict, finding.culprits) for finding in findings_of(scene)] == expected
    assert rules.assess(scene).state.is_ready


def on_gpus(job):
    """rank0 has issued the gather and blocks out of sight. rank1 has left it out."""
    in_a_step(job.warm())
    job.ranks[0].gathers().words[layout.BUSY] = 1
    return job


def test_on_a_gpu_a_rank_that_ends_its_rpc_without_an_operation_is_proved_out_of_step(a_job):
    job = on_gpus(a_job(tp=2))
    assert job.diagnose(after=2) == ("healthy", [])  # it may yet issue it

    job.ranks[1].awaits("rpc")
    status, [finding] = job.diagnose(after=2)

    assert (status, finding.verdict, finding.confidence, finding.culprits) == (
        "hung",
        "collective_mismatch",
        "proved",
        ("rank1",),
    )
    assert "rank1 skipped the all-gather" in finding.summary


def test_on_a_gpu_a_rank_that_raises_is_a_failure_though_its_peer_had_run_ahead(a_job):
    job = on_gpus(a_job(tp=2))
    job.ranks[1].raises().awaits("rpc")

    assert job.cause(after=2) == ("rank_failed", ["rank1"])


def test_an_operation_left_out_heads_the_deadlock_and_needs_no_waiting_engine(a_job):
    job = skipped_gather(a_job(tp=2))
    assert [(each.verdict, each.culprits) for each in job.diagnose()[1]] == [
        ("collective_mismatch", ("rank1",)),
        ("deadlock", ("rank1",)),
    ]

    job.engines[0].runs()  # as while vLLM 0.35 spins
    assert job.cause() == ("collective_mismatch", ["rank1"])
