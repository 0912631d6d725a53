"""Tasks, compiles, scripts and waits for outsiders, on simulated journals."""

import time

import pytest

from stallscope import rules
from stallscope.model.snapshot import Occupation
from stallscope.peers import protocol
from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import Phase
from stallscope_probe.recording import gauges
from stallscope_probe.recording.lanes import Group
from tests.support.stories import at_rest, beats, gist

HEALTHY = ("healthy", [])


def in_task(job, name="update_weights"):
    job.engines[0].writes("rpc").awaits("reply0")
    for rank in job.ranks:
        rank.reads("rpc").is_seen().recorder.begin_rpc(name)
        rank.recorder.begin_task()
    return job


def computes(process, after):
    gauges.set_computed(process.recorder, time.monotonic_ns() + int(after * 1e9))


def with_trainer(job):
    for position, rank in enumerate(job.ranks, 1):
        group = rank.groups["other"] = Group(rank.journal, "other", len(job.ranks) + 1, position, required=False)
        rank.journal.add_fact("group_id", lane=group.lane, id="sync")
    return job


def in_step(job):
    """rank0 waits for rank1."""
    job.engines[0].writes("rpc").awaits("reply0")
    for rank in job.ranks:
        rank.reads("rpc").opens().is_seen().recorder.begin_work()
    job.ranks[0].issue(site="embedding").waits()
    return job


@pytest.mark.parametrize(
    ("rpc", "phase"), [("update_weights", "rpc:update_weights"), ("sleep", "sleeping"), ("wake_up", "waking")]
)
def test_a_task_is_a_phase_for_as_long_as_it_shows_work(a_job, rpc, phase):
    job = in_task(at_rest(a_job(tp=2)), rpc)
    computes(job.ranks[0], 3599)
    job.ranks[1].is_seen(last_work=time.monotonic() + 3599)

    assert gist(job, 3600) == HEALTHY
    assert rules.assess(job.scene(3600)).phase == phase
    assert gist(job, 3606) == ("degraded", [("rank_stalled", "rank0", "rank1")])
    assert gist(job, 3700)[0] == "hung"


def test_a_rank_that_works_does_not_excuse_one_that_is_stuck(a_job):
    job = in_task(at_rest(a_job(tp=2)))
    computes(job.ranks[0], 9)

    assert gist(job, 10) == ("degraded", [("rank_stalled", "rank1")])


def test_cpu_time_excuses_no_step_and_no_wait_in_vllms_own_groups(a_job):
    job = in_step(at_rest(a_job(tp=2)))
    computes(job.ranks[1], 9)
    assert gist(job, 10) == ("degraded", [("rank_stalled", "rank1")])

    job.ranks[1].issue(site="embedding").waits()
    for rank in job.ranks:
        rank.recorder.begin_task()
        computes(rank, 9)

    assert gist(job, 10) == ("degraded", [("rank_stalled", "rank0", "rank1")])


def test_a_single_look_does_not_take_its_own_beginning_for_work(a_job):
    job = in_task(a_job(tp=1))
    job.ranks[0].is_seen(last_work=time.monotonic() + 100)

    assert [rules.assess(job.scene(100, is_one_shot=glance)).status for glance in (False, True)] == [
        "healthy",
        "degraded",
    ]


@pytest.mark.parametrize("phase", [Phase.SERVING, Phase.SLEEPING])
def test_ranks_that_wait_for_a_trainer_are_not_blamed(a_job, phase):
    job = in_task(with_trainer(at_rest(a_job(tp=2))))
    for rank in job.ranks:
        rank.recorder.enter_phase(phase)
    job.ranks[0].issue("broadcast", "other", root=0).waits()
    assert gist(job, 6) == ("degraded", [("rank_stalled", "rank1")])

    job.ranks[1].issue("broadcast", "other", root=0).waits()

    assert [gist(job, after) for after in (1, 6, 61)] == [
        HEALTHY,
        ("degraded", [("outside_wait",)]),
        ("hung", [("outside_wait",)]),
    ]


@pytest.mark.parametrize("through", ["c10d", "pynccl"])
def test_on_a_gpu_the_last_operation_tells_that_it_is_the_trainer(a_job, through):
    job = in_task(with_trainer(a_job(tp=1)))
    [rank] = job.ranks
    rank.issue("broadcast", "other", root=0) if through == "c10d" else rank.recorder.outside_operation()
    assert gist(job, 6) == ("degraded", [("rank_stalled", "rank0")])

    rank.journal.add_fact("identity", gpu="GPU-0")
    assert gist(job, 6) == ("degraded", [("outside_wait",)])

    rank.recorder.touch()
    assert gist(job, 6) == ("degraded", [("rank_stalled", "rank0")])


def test_a_compile_is_a_phase_and_its_lock_is_waited_for_only_while_someone_compiles(a_job):
    job = in_step(at_rest(a_job(tp=3)))
    job.ranks[1].is_seen(Occupation.COMPILING)
    job.ranks[2].is_seen(Occupation.IN_COMPILER)
    assert gist(job, 600) == HEALTHY
    assert rules.assess(job.scene(600)).phase == "compiling"

    job.ranks[1].issue(site="embedding").waits().is_seen()

    assert gist(job, 600) == ("hung", [("rank_stalled", "rank2")])


def test_a_gpu_that_waits_behind_a_compile_is_not_blamed(a_job):
    job = in_step(at_rest(a_job(tp=2)))
    job.ranks[1].is_seen(Occupation.COMPILING).words[layout.MARKS_ISSUED] = 1

    assert gist(job, 600) == HEALTHY


def test_a_script_may_keep_its_ranks_waiting_in_its_own_groups(a_job):
    job = with_trainer(a_job(tp=2).warm())
    for rank in job.ranks:
        rank.is_seen().journal.add_fact("identity", roles=["engine", "worker"])
    job.ranks[0].issue("barrier", "other").waits()
    assert gist(job, 600) == HEALTHY

    job.ranks[0].opens().issue(site="embedding").waits().recorder.begin_work()
    computes(job.ranks[1], 599)
    assert gist(job, 600) == HEALTHY
    assert gist(job, 606) == ("degraded", [("rank_stalled", "rank1")])


@pytest.mark.parametrize("phase", [Phase.SERVING, Phase.LOADING])
def test_an_engine_is_not_blamed_for_workers_that_have_no_probe(tmp_path, a_job, phase):
    job = at_rest(a_job(tp=2, executor="ray", world_size=2))
    for rank in job.ranks:
        (job.folder / f"{rank.journal.name}.journal").unlink()
    job.engines[0].writes("rpc").awaits("reply0").recorder.enter_phase(phase)

    assert gist(job, 1) == ("unknown", [])
    if phase is Phase.LOADING:
        assert gist(job, 600) == ("unknown", [])
    else:
        assert gist(job, 600) == ("degraded", [("rank_stalled",)])
        assert "stallscope install-probe" in job.diagnose(600)[1][0].summary


def test_a_teardown_that_the_engine_has_outlived_was_anothers(a_job):
    job = at_rest(a_job(tp=2))
    job.frontend.marks("teardown")
    assert rules.assess(job.scene()).phase == "stopping"

    job.frontend.journal.set_note("teardown", {"at": time.monotonic_ns() - 2 * 10**9, "alive": None})
    job.reader = type(job.reader)(job.folder)

    assert gist(in_step(job), 6) == ("degraded", [("rank_stalled", "rank1")])


def test_a_task_reaches_a_peer_on_its_own_clock(a_job):
    job = in_task(a_job(tp=1))
    computes(job.ranks[0], 0)
    job.ranks[0].recorder.outside_operation()
    own = job.scene().now.by_name["rank0"]

    sent = protocol.reading("id", 0, False, [[own]]).replace(b"{", b'{"age":0,', 1)
    [[received]] = protocol.Reading.model_validate_json(sent).runs
    remote = protocol.as_remote(received, "peer", 100, 0, 0)

    times = [(each.task_since, each.computed_at, each.outside_at) for each in (own, remote)]
    assert times[1] == tuple(time + 100 for time in times[0])


def in_an_actor(a_job):
    job = at_rest(a_job(tp=2))
    job.frontend.journal.add_fact("identity", is_ray_actor=True)
    return job


def test_an_actor_that_ends_with_its_engine_was_stopped_by_ray(a_job):
    job = in_an_actor(a_job)
    job.engines[0].dies()
    assert job.diagnose(after=-1)[1] == []

    job.frontend.dies()
    assert job.diagnose() == HEALTHY
    for rank in job.ranks:
        rank.dies()
    assert job.diagnose(after=60) == HEALTHY


def test_an_engine_that_dies_beneath_a_living_actor_has_failed(a_job):
    job = in_an_actor(a_job)
    job.engines[0].dies()

    assert job.cause(after=1) == ("rank_failed", ["engine0"])


@pytest.mark.parametrize("why", ["it was busy", "its peers live on"])
def test_an_actor_has_failed_if(a_job, why):
    job = a_job(tp=2).warm()
    actor = job.ranks[1]
    actor.journal.add_fact("identity", is_ray_actor=True, root=True)
    if why == "it was busy":
        actor.recorder.begin_work()
    else:
        beats(job, 11, but=[actor])
    actor.dies()

    assert job.cause(after=11) == ("rank_failed", ["rank1"])
