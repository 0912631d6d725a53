"""A few of the scorecard's random places, and two that once went wrong, on one real vLLM."""

import contextlib

import pytest

from tests.scorecard.random_places import PARTS, Bench
from tests.vllm.environments import CURRENT

pytestmark = pytest.mark.release(CURRENT)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Bench(stack, tmp_path_factory.mktemp("places"), "tp1", stall_seconds=3)


def named(bench, function):
    return next(place for place in bench.recorded if place.function.endswith(function))


@pytest.mark.parametrize("seed", range(len(PARTS)))
def test_a_random_place(bench, seed):
    trial = bench.try_place(bench.place_for(seed), seed)

    assert trial.misses == []
    assert trial.is_in_stacks or not trial.is_unanswered


def test_a_stuck_tokenizer_drains_the_server(bench):
    trial = bench.try_place(named(bench, "TokenizerPool.__call__"))

    assert (trial.misses, trial.verdict, trial.was_drained, trial.is_in_stacks) == (
        [],
        "requests_unanswered",
        True,
        True,
    )
    report = bench.server.get(f"/incidents/{bench.server.incidents()[0]['id']}?format=text").text
    assert all(words in report for words in ("Threads of frontend0", "tokenize_prompt", "create_chat_completion"))
    assert "Say something" not in report


def test_a_stuck_grammar_does_not(bench):
    trial = bench.try_place(named(bench, "._create_grammar"))

    assert (trial.misses, trial.verdict, trial.was_drained, trial.is_in_stacks) == ([], "request_stalled", False, True)
