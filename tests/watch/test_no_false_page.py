"""Stops, copies, sweeps and replacements that must not page."""

import os
import shutil
import time
from unittest import mock

import pytest

from stallscope_probe.hooks.vllm import stops
from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import Phase
from stallscope_probe.journal.writer import Journal
from tests.support.namespaces import NEEDS_ROOT
from tests.support.sidecars import SteppedSidecar, later, with_wrong_dtype
from tests.support.simulation import Process


def file_of(process, suffix=layout.SUFFIX):
    return process.job.folder / (process.journal.name + suffix)


def stopped(job):
    job.frontend.marks("signal")
    job.engines[0].marks("teardown")
    return crashed(job)


def crashed(job):
    for process in job.processes:
        process.dies()
    return job


def as_an_older_probe():
    """Its journals do not hold their own names."""
    add = Journal.add_fact
    return mock.patch.object(Journal, "add_fact", lambda self, fact, **f: fact == "journal" or add(self, fact, **f))


@pytest.mark.parametrize("make", [shutil.copy, os.link])
@pytest.mark.parametrize("is_older", [False, True])
def test_a_copy_of_a_journal_is_no_process_and_hides_no_hang(a_job, make, is_older):
    with as_an_older_probe() if is_older else mock.patch.dict({}):
        job = a_job(tp=2).warm()
    for number, process in enumerate(job.processes):
        make(file_of(process), job.folder / f"{number}-backup.journal")
    sidecar = SteppedSidecar(job)
    assert (sidecar.step()["status"], len(sidecar.step()["processes"])) == ("healthy", 4)

    for number, size in enumerate((100, layout.FACTS_OFFSET + 400, layout.RINGS_OFFSET + 200)):
        os.truncate(shutil.copy(file_of(job.ranks[1]), job.folder / f"damaged{number}.journal"), size)

    assert with_wrong_dtype(job) and sidecar.step()["findings"][0]["culprits"] == ["rank1"]


def test_a_copy_that_outlasts_its_journal_is_no_crash(a_job):
    job = a_job(tp=2).warm()
    for number, process in enumerate(job.processes):
        file_of(process.dies()).rename(job.folder / f"{number}.journal")

    assert SteppedSidecar(job).step()["deployments"] == []


@pytest.mark.parametrize("swept", [(0,), (1,), (0, 1), (0, 1, 2), (1, 3)], ids=str)
@pytest.mark.parametrize("was_watched", [False, True])
def test_a_stop_stays_a_stop_when_some_of_its_journals_are_swept(a_job, swept, was_watched):
    job = stopped(a_job(tp=2).warm())
    sidecar = SteppedSidecar(job)
    assert not was_watched or sidecar.step()["status"] == "healthy"

    for index in swept:
        file_of(job.processes[index]).unlink()

    assert sidecar.step()["findings"] == sidecar.incidents.summaries() == []


@pytest.mark.parametrize("is_older", [False, True])
def test_a_stop_is_a_stop_among_more_journals_than_a_roll_call_holds(a_job, is_older):
    job = a_job(tp=2).warm()
    crowd = [f"9{number:012}-{0:012}" for number in range(600)]
    if is_older:
        job.frontend.marks("signal", alive=crowd[-400:])
    else:
        for name in crowd:
            (job.folder / f"{name}.journal").touch()
        with mock.patch("stallscope_probe.journal.folder._is_locked", return_value=True):
            stops.mark(job.frontend.recorder, "signal")
        for name in crowd:
            (job.folder / f"{name}.journal").unlink()

    assert crashed(job).diagnose() == ("healthy", [])


@pytest.mark.parametrize("step", [-3600, -2, 0, 2, 3600])
def test_a_sigterm_comes_before_the_errors_that_it_causes_whatever_the_wall_clock_did(a_job, step):
    job = a_job(tp=2).warm()
    stop_file = file_of(job.frontend.dies(), layout.STOP_SUFFIX)
    stop_file.write_text("Stack (most recent call first):")
    os.utime(stop_file, (time.time() + step,) * 2)
    time.sleep(0.01)
    job.ranks[0].issue().waits().raises("RuntimeError")

    with mock.patch("time.time", return_value=time.time() + step):
        assert crashed(job).diagnose() == ("healthy", [])


def test_a_death_is_not_proved_once_its_stop_file_is_gone(a_job):
    job = a_job(tp=2).warm()
    job.frontend.journal.add_fact("stop_file")

    assert crashed(job).diagnose() == ("unknown", [])


@pytest.mark.parametrize("name", ["tiny", "other-8001"])
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("clock_step", [0, -3600])
@pytest.mark.parametrize("inherits_launch", [False, True])
def test_a_replacement_gets_no_503(a_job, name, overlaps, clock_step, inherits_launch):
    old = a_job(tp=2).warm()
    sidecar = SteppedSidecar(old)
    if not overlaps:
        assert crashed(old) and sidecar.step() and sidecar.health() == (503, "crashed")
    with mock.patch("time.time_ns", lambda now=time.time_ns: now() + clock_step * 10**9):
        new = a_job(tp=2, name=name, launch=old.launch if inherits_launch else None)
    sidecar.jobs.append(new)
    if overlaps:
        sidecar.step()
        for process in crashed(old).processes:
            process.words[layout.HEARTBEAT] = time.monotonic_ns()

    for phase, status in ((Phase.LOADING, "starting"), (Phase.SERVING, "healthy")):
        for rank in new.ranks:
            rank.recorder.enter_phase(phase)
        sidecar.step_until_stored()
        assert sidecar.health() == sidecar.health(name) == (200, status)

    with later(601):
        sidecar.step()
        assert [each["name"] for each in sidecar.step()["deployments"]] == [name]
    assert [each.closed is not None for each in sidecar.incidents.summaries()] == [True]


def test_a_start_after_a_reboot_replaces_a_crash_whose_times_are_later(a_job):
    old, new = crashed(a_job()), a_job()
    for process in old.processes:
        process.journal.add_fact("identity", boot="one", started=time.monotonic_ns() + 10**12)
    for process in new.processes:
        process.journal.add_fact("identity", boot="two")

    assert [(each["name"], each["status"]) for each in SteppedSidecar(old, new).step()["deployments"]] == [
        ("tiny", "healthy")
    ]


def test_a_wait_that_an_exception_ended_long_ago_blames_nobody(a_job):
    job = a_job(tp=2).warm()
    job.ranks[1].awaits("rpc").recorder.break_wait()
    job.warm().ranks[1].raises("OutOfMemoryError")

    [finding] = job.diagnose()[1]

    assert finding.summary == "rank1 raised OutOfMemoryError in forward (llama.py:7)."


def test_two_servers_that_inherited_one_launch_are_two_deployments(a_job):
    one = a_job(name="a")
    other = a_job(name="b", launch=one.launch)
    Process(one, ["frontend"])

    processes = SteppedSidecar(one, other).step()["processes"]

    assert [(each["deployment"], each["name"]) for each in processes if each["roles"] == ["frontend"]] == [
        ("a", "frontend0"),
        ("a", "frontend1"),
        ("b", "frontend0"),
    ]


@NEEDS_ROOT
def test_another_users_journal_is_no_member_of_a_group(a_job):
    job = a_job(tp=2).warm()
    stranger = Process(job, ["worker"], rank=2)
    stranger.join("tp", [job.ranks[0], stranger], "tp0")
    stranger.opens().gathers().waits()
    os.chown(file_of(stranger), 2000, 2000)

    diagnosis = SteppedSidecar(job).step()

    assert diagnosis["findings"] == []
    assert {each["name"]: each["status"] for each in diagnosis["deployments"]} == {
        "tiny": "healthy",
        "tiny-2": "unknown",
    }
