"""`terminate` ends a hung deployment, and nothing else. The locks and the signals are real."""

import errno
import os
from unittest import mock

import pytest

from stallscope.rules import Limits
from stallscope.sources.folder import JournalFolder
from stallscope.watch import once
from stallscope.watch.snapshot_reader import SnapshotReader
from tests.support.processes import until
from tests.support.sidecars import SteppedSidecar, watch
from tests.support.stories import hung


def terminating(job):
    return SteppedSidecar(folder=job.folder, on_hang="terminate")


def test_our_own_kill_is_no_crash_to_any_reader(start):
    job = hung(start())

    sidecar = watch(terminating(job))

    until(lambda: not job.holders.living())
    alone = once.from_journals(SnapshotReader(JournalFolder(job.folder), Limits()))
    for diagnosis in (watch(sidecar).diagnosis(), watch(terminating(job)).diagnosis(), alone):
        assert (diagnosis.status, [each.verdict for each in diagnosis.findings]) == ("hung", ["collective_mismatch"])
    assert sidecar.tally().terminations == {("tiny", "ended"): 1}
    [incident] = sidecar.incidents.summaries()
    assert [each.event for each in incident.events] == ["incident_opened", "terminating", *["process_ended"] * 4]


@pytest.mark.parametrize("name", ["tiny", "other"])
@pytest.mark.parametrize("hung_one", [0, 1])
def test_a_neighbour_that_inherited_the_launch_lives_on(start, name, hung_one):
    first = start()
    jobs = [first, start(name=name, launch=first.launch)]
    victim = hung(jobs.pop(hung_one))

    watch(terminating(victim))

    until(lambda: not set(victim.holders.living()) - {victim.frontend})
    assert jobs[0].holders.living() == jobs[0].processes


def test_it_acts_though_one_process_has_died(start):
    job = hung(start())
    job.holders.kill(job.ranks[1])

    sidecar = watch(terminating(job))

    until(lambda: not job.holders.living())
    assert watch(sidecar).diagnosis().status == "crashed"


def test_after_a_crash_vllm_is_given_time_to_shut_down_by_itself(start):
    job = start()
    job.ranks[0].opens().issue(site="embedding").waits()
    job.holders.kill(job.ranks[1])

    sidecar = watch(terminating(job))
    assert len(job.holders.living()) == 3

    watch(sidecar, seconds=6)
    until(lambda: not job.holders.living())


def test_it_acts_once_the_state_folder_has_room_again(start):
    job = hung(start())
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        sidecar = watch(terminating(job))
    assert job.holders.living() == job.processes
    assert 'total{deployment="tiny",result="refused_unstored"} 1' in sidecar.http.get("/metrics").text

    watch(sidecar)

    until(lambda: not job.holders.living())


def test_a_hang_that_ends_by_itself_before_the_kill_is_spared(start):
    job = start()
    job.ranks[0].opens().issue(site="embedding").waits()
    job.ranks[1].opens().issue(site="embedding", dtype="float16")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        sidecar = watch(terminating(job))
    assert sidecar.terminator.saw_a_hang
    job.warm().ranks[0].opens().issue(site="embedding").waits()

    watch(sidecar)

    assert (job.holders.living(), sidecar.terminator.saw_a_hang) == (job.processes, False)


@pytest.mark.parametrize("lack", ["python", "kernel"])
def test_it_acts_without_pidfd(start, monkeypatch, lack):
    job = hung(start())
    if lack == "python":
        monkeypatch.delattr(os, "pidfd_open")
    else:
        monkeypatch.setattr(os, "pidfd_open", mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))

    watch(terminating(job))

    until(lambda: not job.holders.living())


def events(sidecar):
    [incident] = sidecar.incidents.summaries()
    return [event.event for event in incident.events]


@pytest.mark.parametrize("lack", ["namespace", "permission"])
def test_without_privileges_it_says_so_at_once_and_refuses(start, caplog, lack):
    job = start()
    sidecar = terminating(job)
    hidden = mock.patch("stallscope.sources.journal.JournalFile.holder", return_value=0)
    with hidden if lack == "namespace" else mock.patch("os.kill", side_effect=PermissionError):
        sidecar.step()
        assert caplog.text.count("STALLSCOPE_ON_HANG cannot kill tiny") == 1
        hung(job)
        watch(watch(sidecar))

    assert job.holders.living() == job.processes
    assert sidecar.tally().terminations == {("tiny", "refused_unprivileged"): 1}
    assert events(sidecar) == ["incident_opened", "termination_refused"]
    assert sidecar.incidents.summaries()[0].terminated is None


@pytest.mark.parametrize(
    "kill", [lambda file: None, pytest.param(lambda file: 1 / 0, marks=pytest.mark.swallows("task terminate failed"))]
)
def test_a_kill_that_leaves_a_process_alive_counts_as_failed(start, monkeypatch, kill):
    job = hung(start())
    monkeypatch.setattr("stallscope.watch.signals._kill_holder", kill)
    monkeypatch.setattr("stallscope.watch.recovery._EXIT_SECONDS", 0)

    sidecar = watch(watch(terminating(job)))

    assert sidecar.tally().terminations == {("tiny", "failed"): 1}
    assert events(sidecar) == ["incident_opened", "terminating", "termination_failed"]
