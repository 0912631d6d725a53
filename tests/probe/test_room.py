"""The probe is a guest in /dev/shm, and records for as long as its process lives."""

import gc
import json
import subprocess
import sys

import pytest

from stallscope_probe.journal import layout
from stallscope_probe.recording.lanes import Channel
from tests.support.namespaces import NEEDS_ROOT

ON_A_SMALL_DEV_SHM = """
import json, os, pathlib, shutil, sys
from tests.support.simulation import SimulatedJob
folder = pathlib.Path("/dev/shm/stallscope")
for _ in range(int(sys.argv[1])):
    if os.fork() == 0:
        SimulatedJob(folder, tp=8)
        os._exit(0)
    os.wait()
job = SimulatedJob(folder, tp=8).warm()
rings = [rank.groups["tp"].capacity for rank in job.ranks]
kept = sum((folder / f"{each.journal.name}.journal").exists() for each in job.processes)
print(json.dumps({"rings": rings, "kept": kept, "free": shutil.disk_usage(folder).free >> 20}))
"""


@NEEDS_ROOT
@pytest.mark.parametrize(("size", "crashes", "least_free"), [(64, 0, 32), (64, 8, 32), (300, 8, 272)])
def test_tp_8_is_fully_watched_and_dead_journals_give_way(size, crashes, least_free):
    mounted = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size={size}m none /dev/shm && exec "$@"', "sh"]

    found = json.loads(subprocess.check_output([*mounted, sys.executable, "-c", ON_A_SMALL_DEV_SHM, str(crashes)]))

    assert (found["kept"], found["rings"]) == (10, [layout.LARGE_RING] * 8)
    assert found["free"] >= least_free


def rebuild(job, name, number):
    for rank in job.ranks:
        rank.groups.pop(name, None)
        rank.join(name, job.ranks, f"{name}.{number}")


def assert_a_mismatch_is_found(job):
    assert job.diagnose() == ("healthy", [])
    job.warm().ranks[0].opens().issue(site="embedding")
    job.ranks[1].opens().gathers()
    assert job.cause() == ("collective_mismatch", ["rank1"])


def test_a_tp_group_is_rebuilt_again_and_again(a_job, request):
    gc.disable()  # vLLM freezes the collector, so a group's room must come back without it
    request.addfinalizer(gc.enable)
    job = a_job(tp=2)
    for number in range(60):
        rebuild(job, "tp", number)
        assert job.warm().diagnose() == ("healthy", [])

    assert job.ranks[0].groups["tp"].capacity == layout.LARGE_RING
    assert_a_mismatch_is_found(job)


@pytest.mark.parametrize("is_read_meanwhile", [False, True])
@pytest.mark.slow
def test_more_groups_and_pairs_come_and_go_than_the_tables_could_hold(a_job, is_read_meanwhile):
    job = a_job(tp=2)
    for number in range(6000):
        rebuild(job, "other", number)
        for rank in job.ranks:
            rank.issue(group="other", size=number)
            Channel(rank.journal, "pair", writes=True, group=rank.groups["other"]).pass_one(foreground=True)
        if is_read_meanwhile and number % 97 == 0:
            assert job.diagnose() == ("healthy", [])

    assert job.ranks[0].words[layout.FACT_EDITION] > 0
    assert_a_mismatch_is_found(job)


def test_a_record_of_a_rings_next_group_is_not_taken_for_the_earlier_groups(a_job):
    job = a_job(tp=2).warm()
    job.scene()
    ring = next(iter(job.reader.rings().values()))
    assert ring.between(1, 3)

    for number in range(12):
        rebuild(job, "tp", number)
        job.warm()

    assert ring.between(1, 3) == []


def test_a_journal_is_of_format_1_until_it_reuses_its_room(a_job):
    job = a_job(tp=2).warm()
    assert job.ranks[0].words[layout.FORMAT] == 1

    for number in range(12):
        rebuild(job, "tp", number)

    assert job.ranks[0].words[layout.FORMAT] == 2


@pytest.mark.parametrize("are_kept", [False, True])
def test_more_graphs_are_captured_than_the_journal_could_list(a_job, are_kept):
    job, kept = a_job(tp=2), []
    for rank in job.ranks:
        rank.recorder.begin_capture(lambda: True)
        [(group, call, _, signature)] = rank.issue(size=0).recorder.captured
        for number in range(1000):
            rank.recorder.captured = [(group, call, 10**6 + number, signature + 10**6 + number)] * 160
            [replay] = rank.recorder.end_capture()
            rank.opens().recorder.replay(replay)
            kept += [replay] * are_kept

    assert bool(job.scene().now.by_name["rank0"].identity.blind_spots) == are_kept
    assert job.diagnose() == ("healthy", [])
    for rank, size in zip(job.ranks, (1, 2), strict=True):
        rank.opens().replays([{"size": size}, {"size": 7}])
    assert job.cause()[0] == "collective_mismatch"
