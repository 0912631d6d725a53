"""A start stalls when no process has shown work for as long as a hang, which is 60 s here."""

import time

import pytest

from stallscope import rules
from stallscope.model.snapshot import StartPlace, Vitals
from stallscope_probe.journal.layout import Phase

CHILD, OTHER = StartPlace.CHILD, StartPlace.OTHER_PROCESS


def is_at(process, place, works_for=0, **more):
    process.vitals = Vitals("sleeping", time.monotonic() + works_for, start_place=place, **more)


@pytest.fixture
def a_start(a_job):
    """The front end waits for the engine, that for its workers, and those for each other."""

    def start(world_size=2, **config):
        job = a_job(tp=2, has_groups=False, world_size=world_size, **config)
        for process in job.processes:
            process.recorder.enter_phase(Phase.LOADING)
            is_at(process, OTHER if process in job.ranks else CHILD)
        return job

    return start


def summary(job, after=61):
    status, [finding] = job.diagnose(after)
    assert (status, finding.verdict) == ("hung", "startup_stalled")
    return list(finding.culprits), finding.summary


def test_a_rank_that_loads_weights_without_reading_is_a_hang(a_start):
    job = a_start()
    is_at(job.ranks[1], StartPlace.WEIGHTS)

    assert job.diagnose(after=59) == ("starting", [])
    culprits, text = summary(job)
    assert culprits == ["rank1"]
    assert "rank1 is loading the model's weights" in text


def test_nobody_is_at_fault_while_one_process_works(a_start):
    job = a_start()
    is_at(job.ranks[0], StartPlace.DOWNLOAD, works_for=2400)
    is_at(job.ranks[1], StartPlace.WEIGHTS)  # it waits for the download's lock

    assert job.diagnose(after=2400) == ("starting", [])
    assert summary(job, after=2461)[0] == ["rank0", "rank1"]


def test_a_rank_that_never_reaches_the_rendezvous_is_named(a_start):
    job = a_start()
    is_at(job.ranks[0], StartPlace.RENDEZVOUS)
    is_at(job.ranks[1], StartPlace.ELSEWHERE)

    culprits, text = summary(job)
    assert culprits == ["rank1"]
    assert "rank0 waits at the rendezvous" in text


@pytest.mark.parametrize(("world_size", "blamed"), [(2, ["rank0", "rank1"]), (4, [])])
def test_ranks_in_nccls_start_are_blamed_only_if_all_are_in_sight(a_start, world_size, blamed):
    job = a_start(world_size)
    for rank in job.ranks:
        is_at(rank, StartPlace.NCCL_START)

    culprits, text = summary(job)
    assert culprits == blamed
    assert "waits for NCCL to start" in text
    assert ("cannot see some ranks" in text) is not bool(blamed)


def test_rays_placement_is_named(a_start):
    job = a_start(world_size=16)
    is_at(job.engines[0], StartPlace.RAY_PLACEMENT)

    culprits, text = summary(job, after=601)
    assert culprits == ["engine0"]
    assert "waits for Ray to place its workers" in text


@pytest.mark.parametrize("place", [StartPlace.RENDEZVOUS, StartPlace.RAY_PLACEMENT])
def test_a_node_that_is_minutes_late_is_a_finding_and_no_outage_until_ten_minutes(a_start, place):
    job = a_start(world_size=4)
    for process in job.ranks if place is StartPlace.RENDEZVOUS else job.engines:
        is_at(process, place)

    for seconds in (61, 590):
        late = rules.assess(job.scene(after=seconds))
        assert [finding.verdict for finding in late.findings] == ["startup_stalled"]
        assert late.state == rules.State("degraded", is_ready=False, is_down=False)
    assert rules.assess(job.scene(after=601)).state == rules.State("hung", is_ready=False, is_down=True)


def test_a_wait_for_ranks_out_of_sight_is_no_stall_since_those_may_be_loading(a_start):
    assert a_start(world_size=4).diagnose(after=2400) == ("starting", [])


def test_a_child_without_a_journal_is_named_by_its_pid(a_start):
    job = a_start(world_size=4)
    is_at(job.engines[0], CHILD, awaited_children=(4711,))

    culprits, text = summary(job)
    assert culprits == ["engine0"]
    assert "its child process 4711" in text


@pytest.mark.parametrize(
    ("place", "culprits"),
    [(StartPlace.ELSEWHERE, ["frontend0"]), (StartPlace.EVENT_LOOP, ["engine0", "frontend0"]), (CHILD, None)],
)
def test_after_its_engines_an_api_server_can_stall_and_the_rust_front_ends_parent_does_not(a_start, place, culprits):
    job = a_start()
    job.frontend.journal.add_fact("identity", port=8000)
    for process in (*job.engines, *job.ranks):
        process.recorder.enter_phase(Phase.SERVING)
    is_at(job.engines[0], None)
    is_at(job.frontend, place)

    assert rules.assess(job.scene(after=45)).state.is_ready is place.is_wait
    assert (summary(job)[0] if culprits else job.diagnose(after=2400)[1]) == (culprits or [])
