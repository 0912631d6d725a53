"""The rules are told what was observed, and that the rest is not known."""

import io

import pytest

from stallscope import rules
from stallscope.model.snapshot import UNNUMBERED, UNTIMED, Frame
from stallscope.probeless.assess import Explainer
from stallscope.probeless.text import inputs, log
from stallscope.vllm import frames
from tests.probeless.explaining import IN_ALL_REDUCE, ON_LOCK, dump, timeout


def explainer(text, sampled_seconds=None):
    [observations] = log.read(inputs.read(io.BytesIO(text.encode()), "input", id))
    observations.sampled_seconds = sampled_seconds
    return Explainer(observations, rules.Limits())


def test_a_stack_gives_no_number_digest_or_time():
    rank = explainer(dump(IN_ALL_REDUCE, ON_LOCK) * 2).deployment.by_name["rank0"]

    [side] = rank.groups
    [operation] = side.operations
    assert (side.is_counted, operation.number, rank.wait.number, operation.digest) == (
        False,
        UNNUMBERED,
        UNNUMBERED,
        None,
    )
    assert {operation.entered, rank.wait.since, rank.progress, rank.heartbeat} == {UNTIMED}


def test_a_watchdogs_number_is_kept():
    [side] = explainer(timeout(0, number=11)).deployment.by_name["rank0"].groups

    assert (side.is_counted, side.issued, side.operations[0].digest) == (True, 11, None)


@pytest.mark.parametrize(
    ("sampled_seconds", "rounds", "status"),
    [
        (None, {}, "hung"),
        (5, {}, "degraded"),
        (5, {"unchanged_seconds": 5, "needs_second_round": True}, "unknown"),
        (5, {"unchanged_seconds": 59}, "degraded"),
        (5, {"unchanged_seconds": 60}, "hung"),
    ],
)
def test_the_same_stacks_from_files_by_pid_and_round_after_round(sampled_seconds, rounds, status):
    found, *_ = explainer(dump(IN_ALL_REDUCE, ON_LOCK) * 2, sampled_seconds).explain(**rounds)

    assert (found.status, [each.culprits for each in found.findings]) == (status, [("rank1",)] * (status != "unknown"))
    assert found.state.is_ready == (status == "unknown")


def test_the_probes_folder_of_vllm_hooks_is_not_taken_for_vllm():
    assert not frames.is_vllm(Frame("hooked", "stallscope_probe/hooks/vllm/steps.py", 1))
