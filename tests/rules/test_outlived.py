"""A proof says that ranks disagreed, not that every later wait is a hang."""

import pytest

from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import StepKind
from tests.support.simulation import STEP


def with_harmless_mismatch(job, steps_since):
    for rank, dtype in zip(job.warm().ranks, ("bfloat16", "float16"), strict=True):
        rank.opens().issue(site="embedding", dtype=dtype).forward(STEP[1:]).gathers()
    for rank in job.warm(steps=(1,) * steps_since).ranks:
        rank.awaits("rpc")
    return job


def gist(job, after):
    status, findings = job.diagnose(after)
    return status, [(finding.verdict, finding.outlived) for finding in findings]


@pytest.mark.parametrize("steps_since", [0, 1, 300])
def test_a_pause_after_a_mismatch_that_did_not_hang_is_judged_by_itself(a_job, steps_since):
    job = with_harmless_mismatch(a_job(tp=2), steps_since)
    job.ranks[0].reads("rpc").opens().issue(site="embedding").waits()
    job.ranks[1].runs().is_seen("stopped")

    assert gist(job, after=2) == ("degraded", [("collective_mismatch", True)])
    assert gist(job, after=6) == ("degraded", [("rank_stalled", False), ("collective_mismatch", True)])
    assert gist(job, after=61)[0] == "hung"


def test_the_same_harmless_mismatch_again_is_no_hang(a_job):
    job = with_harmless_mismatch(a_job(tp=2), 3)
    job.ranks[0].opens().issue(site="embedding").issue(site="attention").waits()
    job.ranks[1].opens().issue(site="embedding", dtype="float16")

    assert gist(job, after=2) == ("degraded", [("collective_mismatch", True)])


def test_a_later_mismatch_is_a_new_proof_with_its_own_culprit(a_job):
    job = with_harmless_mismatch(a_job(tp=2), 3)
    job.ranks[0].opens().forward().opens().issue(site="embedding").waits()
    job.ranks[1].opens().forward().gathers().waits()

    status, [new, old] = job.diagnose(after=2)

    assert (status, old.culprits, new.culprits, new.outlived) == ("hung", ("rank1",), ("rank0",), False)


def test_hosts_that_run_ahead_of_a_stuck_device_have_not_outlived_a_mismatch(a_job):
    job = with_harmless_mismatch(a_job(tp=2), 1)
    for rank in job.ranks:
        rank.words[layout.MARKS_ISSUED], rank.words[layout.MARKS_FINISHED] = 9, 7

    assert gist(job, after=2) == ("hung", [("collective_mismatch", False)])


def test_a_pause_after_an_exception_that_the_ranks_got_over_is_no_hang(a_job):
    job = a_job(tp=2).warm()
    job.ranks[1].raises()
    job.warm().ranks[0].opens().issue(site="embedding").waits()

    assert gist(job, after=2) == ("degraded", [("rank_failed", True)])


def test_a_pause_while_replicas_serve_on_out_of_step_is_no_hang(a_job):
    job = a_job(dp=2)
    job.ranks[0].dp_step(StepKind.REAL, draft_passes=1)
    job.ranks[1].dp_step(StepKind.DUMMY).dp_step(StepKind.DUMMY)
    for rank in job.ranks * 6:
        rank.dp_step(StepKind.REAL)
    job.ranks[0].dp_step(StepKind.REAL).waits()

    assert gist(job, after=2) == ("degraded", [("step_skew", True)])


def test_a_peer_that_opens_the_failed_step_late_has_not_outlived_the_exception(a_job):
    """Under async scheduling, the next step of the rank that raised pairs up with the step that it left."""
    job = a_job(tp=2).warm()
    job.ranks[0].opens().raises().real_step().awaits("rpc")
    job.ranks[1].real_step().opens().issue(site="embedding").waits()

    [cause, *_] = job.diagnose(2)[1]

    assert (cause.verdict, cause.culprits, cause.outlived) == ("rank_failed", ("rank0",), False)


def test_ranks_that_run_on_one_step_apart_have_not_outlived_the_exception(a_job):
    """The steps are alike, so every collective pairs up, but with that of another step."""
    job = a_job(tp=2).warm()
    job.ranks[0].opens().raises()
    job.warm(steps=(1,) * 12)

    assert gist(job, after=0) == ("degraded", [("rank_failed", False)])
