"""A GPU that computes is no stall. tests/sources/test_passes.py has how long a pass counts as computing."""

import time

from stallscope import rules
from stallscope.model.snapshot import GpuUse, Vitals
from stallscope_probe.journal import layout


def on_device(rank, gpu, computes_for=0, **more):
    rank.words[layout.MARKS_ISSUED] = 1
    now = time.monotonic()
    rank.vitals = Vitals("running", now + computes_for, gpu=gpu, computing_until=now + computes_for, **more)


def test_a_server_stays_ready_for_as_long_as_its_pass_counts_as_work(a_job):
    job = a_job(tp=2).warm()
    for rank in job.ranks:
        on_device(rank, GpuUse.WORKING, computes_for=100)

    assessment = rules.assess(job.scene(after=99))
    assert assessment.status == "healthy"
    assert assessment.state.is_ready
    assert job.cause(after=101) == ("device_stalled", ["rank0", "rank1"])


def test_a_replica_whose_gpu_waits_for_anothers_long_prefill_is_not_stalled(a_job):
    job = a_job(dp=2)
    for rank in job.ranks:
        rank.dp_step(layout.StepKind.REAL)
    on_device(job.ranks[0], GpuUse.WORKING, computes_for=100)
    on_device(job.ranks[1], GpuUse.SPINNING)

    assert job.diagnose(after=99) == ("healthy", [])


def test_a_peers_long_pass_does_not_excuse_a_rank_whose_host_is_stuck(a_job):
    job = a_job(tp=2).warm()
    on_device(job.ranks[0].opens().forward(), None, computes_for=60)
    job.ranks[1].opens().is_seen().recorder.begin_work()

    assert job.cause(after=6) == ("rank_stalled", ["rank1"])


def test_rdma_errors_that_rose_during_a_stall_are_named(a_job):
    job = a_job(tp=2).warm()
    for rank in job.ranks:
        rank.journal.add_fact("identity", host="node1")
        on_device(rank, GpuUse.SPINNING, rdma_errors={"mlx5_0:1 local_ack_timeout_err": 37})

    [finding] = job.diagnose(after=6)[1]

    assert "A kernel is running without any memory activity" in finding.summary
    assert finding.summary.endswith("so suspect the network: mlx5_0:1 local_ack_timeout_err on node1 by 37.")
