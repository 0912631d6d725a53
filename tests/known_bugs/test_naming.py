"""The bugs of recent releases are named only when release, config and signature all fit."""

import time

import pytest

from stallscope.model.snapshot import Frame
from stallscope.vllm import known_bugs
from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import StepKind
from tests.support.stories import at_rest, beats


def named(job, after=6):
    beats(job, after)
    return job.diagnose(after)[1][0].known_bug


@pytest.mark.parametrize(
    ("version", "state", "expected"),
    [("0.26.0", "sleeping", "shm-lost-wakeup"), ("0.26.0", "stopped", None), ("0.27.0", "sleeping", None)],
)
def test_a_worker_that_sleeps_on_a_message(a_job, version, state, expected):
    job = at_rest(a_job(tp=2, version=version, executor="mp"))
    job.engines[0].writes("rpc").awaits("reply0")
    job.ranks[0].reads("rpc").opens().issue().waits()
    job.ranks[1].is_seen(state)

    assert named(job) == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"kv_is_tight": True}, "kv-null-block"),
        ({"kv_is_tight": False}, None),
        ({}, None),
        (
            {"sliding_window": True, "reserve_full_isl": True, "kv_tokens": 9, "max_model_len": 99},
            "swa-admission-stall",
        ),
        (
            {"mamba": True, "multimodal": True, "prefix_caching": True, "mamba_cache_mode": "align"},
            "mamba-align-livelock",
        ),
        (
            {
                "kv_is_tight": True,
                "sliding_window": True,
                "reserve_full_isl": True,
                "kv_tokens": 9,
                "max_model_len": 99,
            },
            None,
        ),
    ],
)
def test_a_scheduler_that_runs_nothing(a_job, config, expected):
    job = at_rest(a_job(tp=2, version="0.19.1", **config))
    job.engines[0].words[layout.STARVED_SINCE], job.engines[0].words[layout.REQUESTS] = time.monotonic_ns(), 1
    for rank in job.ranks:
        rank.recorder.empty_step()

    assert named(job) == expected


@pytest.mark.parametrize(("is_dynamic", "expected"), [(True, "dp-dynamic-draft-count"), (False, None)])
def test_replicas_that_draft_for_different_lengths(a_job, is_dynamic, expected):
    job = a_job(dp=2, version="0.25.1", spec_method="mtp", spec_tokens=3, dynamic_drafts=is_dynamic, runner="v1")
    job.ranks[0].dp_step(StepKind.REAL, draft_passes=3)
    job.ranks[1].dp_step(StepKind.REAL, draft_passes=2).dp_step(StepKind.REAL)

    assert named(job, 0.5) == expected


@pytest.mark.parametrize(
    ("version", "frame", "expected"),
    [
        ("0.31.0", Frame("_profile_single_kernel", "flashinfer/autotuner.py", 1), "flashinfer-autotune-cache"),
        ("0.32.0", Frame("_profile_single_kernel", "flashinfer/autotuner.py", 1), None),
        ("0.31.0", Frame("acquire", "filelock/_api.py", 1), None),
    ],
)
def test_a_stack_names_a_bug_once_it_is_taken(a_job, version, frame, expected):
    job = a_job(tp=2, version=version, moe=True, device="cuda", autotunes=True).warm()
    job.ranks[0].opens().issue().waits()
    job.ranks[1].opens()
    findings = job.diagnose(6)[1]

    [finding] = known_bugs.name(job.scene().now, findings, {"rank1": (frame,)})

    assert (findings[0].known_bug, finding.known_bug) == (None, expected)
