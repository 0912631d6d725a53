import pytest

from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import StepKind
from tests.support.simulation import STEP

REAL, DUMMY = StepKind.REAL, StepKind.DUMMY


def test_a_rank_that_is_merely_behind_is_healthy(a_job):
    job = a_job(tp=2).warm()
    job.ranks[0].real_step().real_step()
    job.ranks[1].opens().forward(STEP[:2])

    assert job.diagnose() == ("healthy", [])


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize(
    "change", [{"kind": "all_gather"}, {"via": "cpu"}, {"dtype": "float16"}, {"op": "MAX"}, {"root": 1}, {"size": 128}]
)
def test_any_difference_in_form_is_a_mismatch_and_history_tells_whose(a_job, culprit, change):
    job = a_job(tp=2).warm()
    job.ranks[culprit].opens().issue(site="embedding", **change)
    job.ranks[1 - culprit].opens().issue(site="embedding")

    status, [finding] = job.diagnose()

    assert (status, finding.verdict, finding.confidence) == ("degraded", "collective_mismatch", "proved")
    assert (finding.culprits, finding.waiting) == ((f"rank{culprit}",), (f"rank{1 - culprit}",))
    assert finding.divergence.number == 19


def test_a_size_that_an_earlier_step_had_is_still_wrong_for_this_one(a_job):
    job = a_job(tp=2).warm(steps=(2, 1, 1))
    job.ranks[0].opens().issue(site="embedding", size=128)
    job.ranks[1].opens().issue(site="embedding")

    assert job.cause() == ("collective_mismatch", ["rank0"])


def test_a_skipped_all_reduce_is_traced_back_from_where_it_shows(a_job):
    job = a_job(tp=2).warm()
    job.ranks[0].opens().forward().waits()
    job.ranks[1].opens().forward(("embedding", "mlp", "attention", "mlp")).gathers().waits()

    status, [finding] = job.diagnose(after=1.5)

    assert (status, finding.culprits, finding.divergence.number) == ("hung", ("rank1",), 23)
    departure = finding.divergence.departure
    assert (departure.change, departure.number, departure.call_site[0].function) == ("skipped", 20, "attention")
    assert "In step 4, rank1 skipped the all-reduce at attention (llama.py:1)" in finding.summary


def test_an_added_all_reduce_blames_the_rank_that_added_it(a_job):
    job = a_job(tp=2).warm()
    job.ranks[0].opens().forward((*STEP[:2], "debugging", *STEP[2:]))
    job.ranks[1].real_step()

    [finding] = job.diagnose()[1]

    assert (finding.culprits, finding.divergence.departure.change) == (("rank0",), "added")


def test_with_no_history_and_no_majority_both_are_named(a_job):
    job = a_job(tp=2)
    job.ranks[0].opens().issue()
    job.ranks[1].opens().gathers()

    assert job.cause() == ("collective_mismatch", ["rank0", "rank1"])


def test_the_minority_is_blamed_without_any_history(a_job):
    job = a_job(tp=4)
    for rank in job.ranks:
        rank.opens().issue(dtype="float16" if rank is job.ranks[2] else "bfloat16")

    assert job.cause() == ("collective_mismatch", ["rank2"])


def test_a_mismatch_needs_no_other_member_to_arrive(a_job):
    job = a_job(tp=4).warm()
    job.ranks[1].opens().issue(site="embedding")
    job.ranks[3].opens().gathers()

    assert job.cause() == ("collective_mismatch", ["rank3"])


def test_call_sites_alone_never_make_a_finding(a_job):
    job = a_job(tp=2)
    job.ranks[0].opens().issue(site="here")
    job.ranks[1].opens().issue(site="there")

    assert job.diagnose() == ("healthy", [])


def test_a_difference_that_the_ring_has_overwritten_is_still_proved(a_job):
    job = a_job(tp=2)
    for rank, dtype in zip(job.ranks, ("float16", "bfloat16"), strict=True):
        rank.opens().issue(dtype=dtype).forward(["mlp"] * (layout.LARGE_RING + 5))

    [finding] = job.diagnose()[1]

    assert (finding.verdict, finding.divergence) == ("collective_mismatch", None)
    assert "The journals no longer hold" in finding.summary


def test_a_difference_that_was_seen_outlasts_the_ring(a_job):
    job = a_job(tp=2).warm()
    for rank, dtype in zip(job.ranks, ("float16", "bfloat16"), strict=True):
        rank.opens().issue(site="embedding", dtype=dtype)
    job.diagnose()
    for rank in job.ranks:
        rank.forward(["mlp"] * (layout.LARGE_RING + 5))

    assert job.diagnose()[1][0].divergence.number == 19


def test_a_rank_that_could_not_hook_proves_nothing(a_job):
    job = a_job(tp=2)
    job.ranks[0].opens().issue()
    job.ranks[1].opens().gathers().words[layout.BLIND] = layout.Blind.OPERATIONS

    assert job.diagnose() == ("unknown", [])


def test_an_operation_from_one_ranks_background_thread_proves_nothing(a_job):
    job = a_job(tp=2)
    job.ranks[0].opens().issue().gathers()
    job.ranks[1].words[job.ranks[1].groups["tp"].word + layout.LANE_BACKGROUND] = 1
    job.ranks[1].opens().gathers()

    assert job.diagnose()[1] == []


@pytest.mark.parametrize("mode", ["fault_tolerance", "elastic_ep"])
def test_where_groups_may_change_a_mismatch_is_only_suspected(a_job, mode):
    job = a_job(tp=2, **{mode: True})
    job.ranks[0].opens().issue().waits()
    job.ranks[1].opens().gathers().waits()

    status, [finding] = job.diagnose(after=2)

    assert (status, finding.confidence) == ("degraded", "suspected")


def test_what_ranks_do_after_a_stop_signal_is_not_compared(a_job):
    job = a_job(tp=2).warm()
    job.ranks[0].opens().issue()
    job.frontend.marks("signal")
    job.ranks[1].issue("barrier")

    assert job.diagnose() == ("healthy", [])


def test_idle_rank_with_too_few_draft_passes_is_step_skew(a_job):
    job = a_job(dp=2, spec_tokens=8)
    job.ranks[0].dp_step(REAL, draft_passes=8)
    job.ranks[1].dp_step(DUMMY, draft_passes=1).dp_step(DUMMY, draft_passes=1)

    [finding] = job.diagnose()[1]

    assert (finding.verdict, finding.confidence) == ("step_skew", "proved")
    assert (
        finding.summary
        == "At all-reduce 3 of group dp, rank1 opens a new dummy step while rank0 is in draft pass 2 of 8."
    )


def test_an_empty_step_and_a_dummy_step_pair_with_one_real_step(a_job):
    job = a_job(dp=2)
    job.ranks[0].dp_step(REAL).dp_step(REAL)
    job.ranks[1].dp_step(REAL).recorder.empty_step()
    job.ranks[1].dp_step(DUMMY)

    assert job.diagnose() == ("healthy", [])


def test_a_rank_that_cannot_see_its_steps_is_not_out_of_step(a_job):
    job = a_job(dp=2)
    job.ranks[0].dp_step(REAL).dp_step(REAL)
    job.ranks[1].dp_step(REAL).issue(group="dp", size=2).words[layout.BLIND] = layout.Blind.STEPS

    assert job.diagnose() == ("unknown", [])


@pytest.mark.parametrize(
    ("via", "after", "culprits"), [("pynccl", 1, ("rank1",)), ("pynccl", 0, ()), ("device", 1, ())]
)
def test_ranks_that_launch_kernels_in_different_groups(a_job, via, after, culprits):
    job = a_job(dp=2, ep=True)
    for groups in [("ep", "ep")] * 3 + [("ep", "dp")]:
        for rank, group in zip(job.ranks, groups, strict=True):
            rank.opens().issue(group="dp", via="cpu", site="sync").issue(group=group, via=via).recorder.begin_work()

    _, findings = job.diagnose(after)

    assert [(each.verdict, each.culprits) for each in findings] == [("collective_mismatch", culprits)] * len(culprits)


def test_a_rank_that_leaves_out_a_kernel_is_found_after_both_hosts_have_run_ahead(a_job):
    job = a_job(dp=2, ep=True)
    job.ranks[0].dp_step(REAL).issue(group="ep", via="pynccl").dp_step(REAL)
    job.ranks[1].dp_step(REAL).dp_step(REAL)

    [finding] = job.diagnose(after=1)[1]

    assert (finding.verdict, finding.divergence.group, finding.divergence.number) == ("step_skew", "ep", 1)


def rounds(job, replica, steps):
    """The engine sends one RPC a round, in which the worker runs as many steps as `steps` says."""
    engine, worker = job.engines[replica], job.ranks[replica]
    for count in steps:
        engine.writes("rpc").recorder.round += 1
        worker.reads("rpc")
        for _ in range(count):
            worker.dp_step(DUMMY)
    worker.awaits("rpc")
    return engine


@pytest.mark.parametrize("steps", [[1, 0, 1], [1, 2, 1]], ids=["missed", "extra"])
def test_engines_that_meet_after_unequal_steps_blame_the_one_off_its_beat(a_job, steps):
    job = a_job(dp=2)
    rounds(job, 0, [1, 1, 1]).issue(group="dp_engines", size=2)
    rounds(job, 1, steps).issue(group="dp_engines", size=2)

    assert job.cause() == ("step_skew", ["rank1"])


def test_encoder_only_replicas_owe_each_other_no_step(a_job):
    """Their engines add a dummy step to each real one, and neither has a collective."""
    job = a_job(dp=2)
    for engine, worker, kinds in zip(job.engines, job.ranks, ([REAL, DUMMY] * 3, [DUMMY] * 3), strict=True):
        worker.issue(group="dp", size=2)  # at start-up
        for kind in kinds:
            engine.writes("rpc").recorder.round += kind == DUMMY
            worker.reads("rpc").opens(kind)
        worker.awaits("rpc")
        engine.issue(group="dp_engines", size=2)

    assert job.diagnose() == ("healthy", [])


def test_a_worker_that_has_yet_to_run_its_rpcs_is_not_behind(a_job):
    job = a_job(dp=2)
    rounds(job, 0, [1, 1, 1]).issue(group="dp_engines", size=2)
    rounds(job, 1, [1, 1]).writes("rpc").issue(group="dp_engines", size=2)

    assert job.diagnose() == ("healthy", [])
