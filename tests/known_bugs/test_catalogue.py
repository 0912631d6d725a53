import pytest

from stallscope_probe import bugs
from stallscope_probe.bugs import facts
from stallscope_probe.bugs.entry import Bug, Exposure, InFinding, Span
from stallscope_probe.journal.layout import StepKind

REAL, DUMMY = StepKind.REAL, StepKind.DUMMY
EAGLE = {
    "dp": 2,
    "spec_method": "eagle",
    "spec_tokens": 3,
    "draft_max_model_len": 64,
    "runner": "v1",
    "version": "0.11.0",
}
MEDUSA = {"tp": 2, "spec_method": "medusa", "draft_tp": 2, "runner": "v0", "version": "0.6.3.post1"}
EXTERNAL = {"dp": 2, "executor": "external_launcher", "runner": "v1", "version": "0.11.0"}


def named(job):
    finding = job.diagnose()[1][0]
    return finding.known_bug and (finding.known_bug, list(finding.culprits))


def short_dummy_run(job, passes=1):
    job.ranks[0].dp_step(REAL, draft_passes=3)
    for rank in job.ranks[1:]:
        rank.dp_step(DUMMY, draft_passes=passes).dp_step(DUMMY)
    return job


def test_the_idle_ranks_are_blamed_even_where_they_are_the_majority(a_job):
    assert named(short_dummy_run(a_job(**{**EAGLE, "dp": 3}))) == ("eagle-dp-dummy-run", ["rank1", "rank2"])


@pytest.mark.parametrize("contradiction", [{"version": "0.12.0"}, {"spec_method": "ngram"}, {"runner": "v2"}])
def test_a_release_or_config_without_the_bug_is_not_given_its_name(a_job, contradiction):
    assert named(short_dummy_run(a_job(**{**EAGLE, **contradiction}))) is None


@pytest.mark.parametrize("version", ["0.12.0rc1", "0.12.0.dev7+gabc", None])
def test_a_build_that_may_have_the_bug_is_given_its_name(a_job, version):
    assert named(short_dummy_run(a_job(**{**EAGLE, "version": version})))[0] == "eagle-dp-dummy-run"


def test_a_patched_rank_does_not_have_the_bug(a_job):
    job = short_dummy_run(a_job(**EAGLE))
    job.ranks[1].journal.add_fact("patch", id="eagle-dp-dummy-run", state="applied", reason="")

    assert named(job) is None


def test_another_skew_on_a_server_with_eagle_is_not_the_bug(a_job):
    assert named(short_dummy_run(a_job(**EAGLE), passes=2)) is None


@pytest.mark.parametrize(("length", "expected"), [(62, ("drafter-skipped-near-max-len", ["rank1"])), (20, None)])
def test_a_skipped_drafter_is_the_bug_only_near_the_limit(a_job, length, expected):
    job = a_job(**EAGLE)
    job.ranks[0].dp_step(DUMMY, draft_passes=3)
    job.ranks[1].dp_step(REAL).recorder.skipped_drafter(length)
    job.ranks[1].dp_step(REAL)

    assert named(job) == expected


@pytest.mark.parametrize(
    ("site", "other", "expected"),
    [
        ("models/medusa.py:compute_logits", "broadcast_object", ("medusa-tp", ["rank0"])),
        ("models/llama.py:compute_logits", "broadcast_object", None),
        ("medusa/models/llama.py:compute_logits", "broadcast_object", None),
        ("models/medusa.py:compute_logits", "all_reduce", None),
    ],
)
def test_only_a_gather_for_the_heads_against_the_next_broadcast_is_medusa_tp(a_job, site, other, expected):
    job = a_job(**MEDUSA)
    job.ranks[0].opens().issue("gather", site=site, root=0)
    job.ranks[1].opens().issue(other)

    assert named(job) == expected


@pytest.mark.parametrize(("is_empty", "expected"), [(True, ("external-launcher-empty-step", ["rank0"])), (False, None)])
def test_asking_too_early_is_the_bug_only_after_an_empty_step(a_job, is_empty, expected):
    job = a_job(**EXTERNAL)
    job.ranks[1].dp_step(REAL).dp_step(REAL)
    job.ranks[0].dp_step(REAL)
    if is_empty:
        job.ranks[0].recorder.empty_step()
    job.ranks[0].issue(group="dp", site="has_unfinished_dp", size=1, op="MAX")

    assert named(job) == expected


@pytest.mark.parametrize(
    ("bug", "version", "runner", "affected"),
    [
        ("medusa-tp", "0.5.5", "v0", True),
        ("medusa-tp", "0.9.2", "v0", True),
        ("medusa-tp", "0.9.2", "v1", False),
        ("eagle-dp-dummy-run", "0.11.2+cu129", "v1", True),
        ("eagle-dp-dummy-run", "0.12.0.post1", "v1", False),
        ("drafter-skipped-near-max-len", "0.10.2", "v1", False),
        ("drafter-skipped-near-max-len", "0.24.0", "v1", True),
        ("drafter-skipped-near-max-len", "0.25.0", "v1", False),
        ("external-launcher-empty-step", "0.11.1rc2.dev45+g1", "v1", True),
        ("external-launcher-empty-step", "0.11.1", "v1", False),
        ("external-launcher-empty-step", "0.33.0", "v1", False),
        ("external-launcher-empty-step", "0.33.0", "v2", True),
        ("external-launcher-empty-step", "0.34.0", "v2", False),
    ],
)
def test_releases(bug, version, runner, affected):
    [entry] = [entry for entry in bugs.BUGS if entry.id == bug]

    assert entry.exposure(version, runner) is (Exposure.AFFECTED if affected else Exposure.UNAFFECTED)


UNPATCHED = Bug(
    id="worker-oom",
    title="A worker runs out of memory",
    spans=(Span((0, 30, 0), (0, 36, 0)),),
    needs="TP above 1",
    conditions={"tp": lambda tp: tp > 1},
    signs="A worker raises OutOfMemoryError.",
    issue=1,
    workaround="Use less.",
    signatures=(InFinding(verdicts=("rank_failed",), role="worker", error="OutOfMemoryError"),),
)


@pytest.mark.parametrize(
    ("layout", "error", "is_named"),
    [
        ({"tp": 2, "version": "0.35.0"}, "OutOfMemoryError", True),
        ({"tp": 2, "version": "0.35.0"}, "ValueError", False),
        ({"tp": 2, "version": "0.36.0"}, "OutOfMemoryError", False),
        ({"tp": 2}, "OutOfMemoryError", False),
        ({"tp": 1, "version": "0.35.0"}, "OutOfMemoryError", False),
    ],
)
def test_a_bug_needs_neither_a_divergence_nor_a_patch(a_job, monkeypatch, layout, error, is_named):
    monkeypatch.setattr(bugs, "BUGS", (*bugs.BUGS, UNPATCHED))
    job = a_job(**layout)
    job.ranks[0].raises(error)

    [finding] = job.diagnose()[1]

    advice = "This is a known bug: a worker runs out of memory. vLLM 0.36.0 fixes it. Workaround: Use less."
    assert (finding.known_bug == "worker-oom") == is_named
    assert finding.advice.startswith(advice) == is_named


def test_each_bug_has_an_id_of_its_own_and_depends_on_declared_facts():
    used = {name for bug in bugs.BUGS for name in (*bug.conditions, *bug.triggers)}

    assert len({bug.id for bug in bugs.BUGS}) == len(bugs.BUGS)
    assert used <= facts.OPTIONS.keys() | facts.FACTS.keys()
