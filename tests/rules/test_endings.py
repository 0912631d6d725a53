"""vLLM shuts down after a stop and after a crash alike. Only the order tells them apart."""

import itertools

import pytest

from stallscope_probe.journal import layout


def shut_down(job):
    """As vLLM does, from the engine's teardown on. Workers are ended with SIGKILL."""
    job.engines[0].marks("teardown")
    for rank in job.ranks:
        rank.dies()
    job.frontend.marks("teardown")
    job.engines[0].marks("signal").dies()
    job.frontend.marks("exit").dies()
    return job


def test_an_ordinary_stop_is_healthy(a_job):
    job = a_job(tp=2).warm()
    job.frontend.marks("signal")

    assert shut_down(job).diagnose(after=100) == ("healthy", [])


def test_errors_that_a_stop_causes_are_no_failure(a_job):
    job = a_job(tp=2).warm()
    job.ranks[1].marks("signal").dies()
    job.engines[0].marks("signal")
    job.ranks[0].issue().waits().raises("RuntimeError")
    job.engines[0].marks("teardown").dies()
    job.ranks[0].dies()
    job.frontend.marks("teardown").dies()

    assert job.diagnose(after=100) == ("healthy", [])


def test_a_killed_worker_is_blamed_and_not_those_that_raised_or_were_killed_after_it(a_job):
    job = a_job(tp=4).warm()
    job.ranks[2].dies()
    job.ranks[0].issue().waits().raises("RuntimeError")
    job.engines[0].raises("RuntimeError")

    status, [finding] = shut_down(job).diagnose()

    assert (status, finding.verdict, finding.culprits) == ("crashed", "rank_failed", ("rank2",))


def test_the_first_exception_is_the_cause(a_job):
    job = a_job(tp=2).warm()
    job.ranks[1].raises("OutOfMemoryError")
    job.engines[0].raises("RuntimeError")

    [finding] = shut_down(job).diagnose()[1]

    assert finding.summary == "rank1 raised OutOfMemoryError in forward (llama.py:7)."


def test_ranks_that_raise_alike_are_all_named(a_job):
    job = a_job(tp=2)
    for rank in job.ranks:
        rank.raises()

    assert job.cause() == ("rank_failed", ["rank0", "rank1"])


def test_a_worker_that_raised_hangs_the_server_only_once_a_peer_waits(a_job):
    job = a_job(tp=2).warm()
    job.ranks[1].raises().awaits("rpc")
    assert job.diagnose(after=5)[0] == "degraded"

    job.ranks[0].opens().issue(site="embedding").waits()
    assert (job.diagnose(after=0.5)[0], job.diagnose(after=1.5)[0]) == ("degraded", "hung")


def test_a_signal_to_one_worker_alone_is_a_failure(a_job):
    job = a_job(tp=2).warm()
    job.ranks[1].marks("signal").dies()

    assert job.diagnose()[1] == [], "the others may yet mark the same signal"
    assert shut_down(job).cause() == ("rank_failed", ["rank1"]), "`stallscope run` takes one last look, at once"


def test_a_forked_worker_wakes_the_front_end_with_its_own_signal(a_job):
    """It inherits the event loop's wake-up pipe, so the front end stops as if asked, though no handler ran there."""
    job = a_job(tp=2).warm()
    job.ranks[1].marks("signal")
    job.frontend.marks("teardown", marks_signals=True)
    job.engines[0].marks("signal").marks("teardown")
    for process in job.processes:
        process.dies()

    assert job.cause() == ("rank_failed", ["rank1"])


ORDERS = [
    order
    for events in (
        ["rank signal", "front signal", "front teardown", "engine signal", "engine teardown"],
        ["rank signal", "front signal", "front teardown"],
        ["rank signal", "front teardown", "engine signal"],
        ["rank signal", "front teardown"],
    )
    for order in itertools.permutations(events)
    if order[0] == "rank signal"
]


@pytest.mark.parametrize("order", ORDERS, ids=", ".join)
def test_a_signal_to_the_whole_group_is_a_stop_in_whatever_order_it_is_handled(a_job, order):
    job = a_job(tp=2).warm()
    processes = {"rank": job.ranks[1], "front": job.frontend, "engine": job.engines[0]}
    for who, cause in map(str.split, order):
        processes[who].marks(cause, marks_signals="front signal" in order)
    for process in job.processes:
        process.dies()

    assert job.diagnose() == job.diagnose(after=100) == ("healthy", [])


def test_a_mismatch_heads_the_abort_that_it_causes(a_job):
    job = a_job(tp=2).warm()
    job.ranks[0].opens().issue(site="embedding").dies()
    job.ranks[1].opens().issue(site="embedding", size=999)

    status, findings = shut_down(job).diagnose()

    assert status == "crashed"
    assert [(f.verdict, f.culprits) for f in findings] == [
        ("collective_mismatch", ("rank1",)),
        ("rank_failed", ("rank0",)),
    ]


def test_a_process_that_cannot_mark_a_stop_is_never_said_to_have_crashed(a_job):
    job = a_job(tp=2)
    job.frontend.words[layout.BLIND] = layout.Blind.STOPS
    for process in job.processes:
        process.dies()

    assert job.diagnose() == ("unknown", [])
