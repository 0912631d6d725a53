"""The probe in real processes on real gloo."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import pytest

from stallscope.rules import Limits
from stallscope.sources.folder import JournalFolder
from stallscope.watch import once
from stallscope.watch.snapshot_reader import SnapshotReader
from tests.support.processes import Job, until

pytestmark = pytest.mark.slow


class Pair:
    def __init__(self, jobs, journals):
        self.jobs, self.folder = jobs, JournalFolder(journals)

    def diagnose(self):
        return once.from_journals(SnapshotReader(self.folder, Limits()))

    def operations(self, rank):
        process = self.folder.read().deployments[0].by_name[f"rank{rank}"]
        ring = next(iter(self.folder.journal(process).rings.values()))
        return [(*each.call.form, each.elements) for each in ring.between(1, ring.issued)]


@pytest.fixture
def run(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(program):
            env = {**os.environ, "STALLSCOPE_DIR": str(tmp_path / "journals"), "GLOO_SOCKET_IFNAME": "lo"}
            command = [sys.executable, Path(__file__).with_name("ranks.py"), program]
            jobs = [
                stack.enter_context(Job([*command, r, tmp_path / "store"], tmp_path / f"log{r}", env)) for r in (0, 1)
            ]
            until(lambda: all("done" in job.log for job in jobs) or any(job.process.poll() for job in jobs), 90)
            assert all("done" in job.log for job in jobs), [job.log for job in jobs]
            pair = Pair(jobs, tmp_path / "journals")
            until(lambda: len(pair.folder.read().deployments) == 1)
            return pair

        yield start


def test_every_collective_is_recorded_once_with_its_form(run):
    pair = run("every_collective")

    assert pair.operations(0) == pair.operations(1)
    assert pair.operations(0) == [
        ("all_reduce", "device", "float32", "SUM", None, 4),
        ("all_reduce", "cpu", "float32", "MAX", None, 4),
        ("all_reduce", "device", "float32", "MIN", None, 4),
        ("broadcast", "device", "float32", None, 1, 4),
        ("reduce", "device", "float32", "SUM", 0, 4),
        ("all_gather", "device", "float32", None, None, 8),
        ("all_gather", "device", "float32", None, None, 8),
        ("gather", "device", "float32", None, 0, 4),
        ("scatter", "device", "float32", None, 1, 4),
        ("reduce_scatter", "device", "float32", "SUM", None, 4),
        ("all_to_all", "device", None, None, None, 0),
        ("barrier", "device", None, None, None, 0),
        ("broadcast_object", "queue", None, None, 0, 0),
    ]
    assert pair.diagnose().status == "healthy"


def test_each_gpu_path_is_recorded_once_with_its_backend(run):
    pair = run("gpu_paths")

    summed = ("all_reduce", "pynccl", "float32", "SUM", None, 4)
    assert pair.operations(0) == pair.operations(1)
    assert pair.operations(0) == [
        summed,
        ("all_reduce", "flashinfer", "float32", "SUM", None, 4),
        ("all_gather", "device", "float32", None, None, 8),
        ("all_gather", "custom-kernel", "float32", None, None, 8),
        ("dispatch", "device", None, None, None, 0),
        ("all_gatherv", "pynccl", "float32", None, None, 3),
        summed,
    ]
    assert pair.diagnose().blind_spots == ()


@pytest.mark.parametrize(
    "program",
    [
        "background_thread",
        "two_groups_of_one_name",
        "nothing_is_kept_alive",
        pytest.param("compiles", marks=pytest.mark.thorough),
        "groups_come_and_go",
    ],
)
def test_healthy_programs(run, program):
    diagnosis = run(program).diagnose()

    assert (diagnosis.status, diagnosis.blind_spots) == ("healthy", ())


def test_ranks_that_both_receive_first_are_deadlocked(run):
    [finding] = run("both_receive_first").diagnose().findings

    assert (finding.verdict, finding.culprits) == ("deadlock", ("rank0", "rank1"))
    assert "in receive 1" in finding.summary


def test_an_exception_is_not_put_down_to_a_wait_that_an_earlier_one_ended(run):
    [finding] = run("raises_after_a_timeout").diagnose().findings

    assert (finding.culprits, "raised ZeroDivisionError in <lambda>" in finding.summary) == (("rank1",), True)


@pytest.mark.swallows("no longer recording operations")
def test_torchs_errors_pass_through_and_a_hook_that_fails_says_so_once(run):
    pair = run("errors_and_references")

    assert [job.log.count("no longer recording operations") for job in pair.jobs] == [1, 1]
    assert pair.diagnose().status == "unknown"


def test_sigterm_is_a_stop_and_still_ends_the_process_while_sigkill_is_a_crash(run):
    pair = run("forks")
    assert [process.pid for process in pair.diagnose().processes] == [job.process.pid for job in pair.jobs]

    assert pair.jobs[1].stop(signal.SIGKILL) == -signal.SIGKILL
    assert pair.jobs[0].stop(signal.SIGTERM) == -signal.SIGTERM

    diagnosis = pair.diagnose()
    assert (diagnosis.status, diagnosis.findings[0].culprits) == ("crashed", ("rank1",))
