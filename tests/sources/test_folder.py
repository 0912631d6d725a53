import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope import reports, rules
from stallscope.sources.folder import JournalFolder
from stallscope_probe.journal import layout
from tests.support.simulation import Process, SimulatedJob, findings_of


def read(job, *others):
    with job.locks(*others):
        return job.reader.read()


def names(snapshot):
    return {each.name: [process.name for process in each.processes] for each in snapshot.deployments}


def test_two_deployments_whose_groups_have_one_name_stay_apart(a_job):
    one, other = a_job(tp=2).warm(), a_job(tp=2)
    for rank in other.ranks:
        rank.opens().gathers()

    snapshot = read(one, other)

    assert names(snapshot) == dict.fromkeys(("tiny", "tiny-2"), ["rank0", "rank1", "engine0", "frontend0"])  # noqa: RUF024
    assert not any(findings_of(rules.RuleContext(each)) for each in snapshot.deployments)


def test_a_restart_takes_the_place_of_its_predecessor_even_if_a_worker_lives_on(a_job):
    old = a_job(tp=2)
    for process in old.processes[:-1]:
        process.dies()
    new = a_job(tp=2)

    snapshot = read(new, old)

    [deployment] = snapshot.deployments
    assert (deployment.name, deployment.run) == ("tiny", new.frontend.journal.name)
    assert [len(replaced.processes) for replaced in snapshot.replaced] == [4]


def test_a_crash_is_not_hidden_by_a_namesake_that_ran_beside_it(a_job):
    first, second = a_job(), a_job()
    for process in first.processes:
        process.dies().words[layout.HEARTBEAT] += 10**9

    assert list(names(read(first, second))) == ["tiny", "tiny-2"]


def test_two_engines_of_one_script_are_two_deployments(a_job):
    job = a_job()
    Process(job, ["engine", "worker"], rank=0, deployment="second")

    assert names(read(job)) == {"tiny": ["rank0", "engine0", "frontend0"], "second": ["rank0"]}


def test_a_missing_member_makes_the_status_unknown(a_job):
    job = a_job(tp=2).warm()
    (job.folder / f"{job.ranks[1].journal.name}.journal").unlink()

    assert job.diagnose() == ("unknown", [])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (os.mkfifo, "not a plain file"),
        (os.mkdir, "not a plain file"),
        (lambda path: path.symlink_to(next(path.parent.iterdir())), "not a plain file"),
        (Path.touch, "truncated"),
        (lambda path: path.write_bytes(b"x" * 4096), "not a stallscope journal"),
        (lambda path: path.write_bytes(layout.HEADER.pack(layout.MAGIC, 99).ljust(4096)), "upgrade the sidecar"),
    ],
)
def test_a_bad_file_is_a_blind_spot_and_the_rest_stays_watched(a_job, make, reason):
    job = a_job(tp=2).warm()
    make(job.folder / "bad.journal")

    snapshot = read(job)

    [problem] = (spot.text for spot in snapshot.problems)
    assert "bad.journal" in problem
    assert reason in problem
    assert len(names(snapshot)["tiny"]) == 4


def test_a_journal_that_shrinks_does_not_kill_the_reader(a_job):
    job = a_job(tp=2).warm()
    read(job)
    os.ftruncate(job.ranks[1].journal._fd, 100)

    assert "truncated" in read(job).problems[0].text


def test_a_torn_record_is_not_believed(a_job):
    job = a_job(tp=2).warm()
    group = job.ranks[1].groups["tp"]
    digest = group.ring + group.records * layout.OPERATION.size + 8
    job.ranks[1].journal.memory[digest] ^= 1

    assert job.diagnose()[1] == []


def judge_everything(job):
    for _ in range(2):
        snapshot = read(job)
        scenes = [rules.RuleContext(each, each, rules.Limits(stall_seconds=1e-9)) for each in snapshot.deployments]
        assessed = [rules.assess(scene) for scene in scenes]
        diagnosis = reports.diagnosis(assessed, snapshot.problems, snapshot.taken, snapshot.wall_offset)
    return {process.name for process in diagnosis.processes}


REGIONS = [
    (16, layout.lane_word(6) * 8),
    (layout.FACTS_OFFSET, 1500),
    (layout.STEPS_OFFSET, 400),
    (layout.RINGS_OFFSET, 2000),
]
damage = st.sampled_from(REGIONS).flatmap(
    lambda region: st.tuples(st.integers(region[0], sum(region)), st.binary(min_size=1, max_size=24))
)


@settings(max_examples=200)
@given(st.lists(damage, min_size=1, max_size=8))
def test_no_damage_to_one_journal_hides_the_others(wounds):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(SimulatedJob(Path(folder), tp=2, dp=2)) as job:
        job.warm().ranks[0].opens().issue().waits()
        for offset, data in wounds:
            job.ranks[1].journal.memory[offset : offset + len(data)] = data

        assert {"rank0", "rank2", "rank3"} <= judge_everything(job)


values = st.recursive(st.none() | st.booleans() | st.integers() | st.text(max_size=4), st.lists, max_leaves=4)
FIELDS = ["rank", "roles", "config", "started", "lane", "id", "text", "wall_offset", "operations", "state", "versions"]
CONFIGS = st.dictionaries(st.sampled_from(["dp_rank", "spec_tokens", "runner"]), values)


@settings(max_examples=200)
@given(
    st.sampled_from(["identity", "group", "group_id", "channel", "call", "graph", "patch", "blind_spot", "newer"]),
    st.dictionaries(st.sampled_from(FIELDS), values | CONFIGS, max_size=3),
)
def test_no_fact_in_one_journal_hides_the_others(fact, fields):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(SimulatedJob(Path(folder), tp=2)) as job:
        job.warm().ranks[0].opens().issue().waits()
        job.ranks[1].journal.add_fact(fact, **fields)

        assert {"rank0", "engine0"} <= judge_everything(job)


def test_a_folder_that_is_a_file_is_a_problem(tmp_path):
    (tmp_path / "file").touch()

    assert "Not a directory" in JournalFolder(tmp_path / "file").read().problems[0].text
