"""A few of the scorecard's random places, and two that once went wrong, on one real vLLM."""

import contextlib
import re
from typing import get_args

import pytest

from stallscope.model.canary import CanaryKind
from stallscope.sources.folder import JournalFolder
from stallscope.watch import canaries
from tests.scorecard.random_places import PARTS, Bench
from tests.support.processes import free_port
from tests.vllm.environments import CURRENT
from tests.vllm.servers import Server

pytestmark = pytest.mark.release(CURRENT)


def server_with_canary(*args, **settings):
    port = free_port()
    return Server(*args, vllm_port=port, canary_url=f"http://127.0.0.1:{port}", **settings)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Bench(stack, tmp_path_factory.mktemp("places"), "tp1", server_with_canary, stall_seconds=3)


@pytest.mark.parametrize("seed", range(len(PARTS)))
def test_a_random_place(bench, seed):
    trial = bench.try_place(bench.place_for(seed), seed)

    assert trial.misses == []
    assert trial.is_in_stacks or not trial.is_unanswered


def test_a_stuck_tokenizer_drains_the_server(bench):
    trial = bench.try_place(bench.place_named("TokenizerPool.__call__"), holds=True)

    assert (trial.misses, trial.verdict, trial.was_drained, trial.is_in_stacks) == (
        [],
        "requests_unanswered",
        True,
        True,
    )
    report = bench.server.get(f"/incidents/{bench.server.incidents()[0]['id']}?format=text").text
    assert all(words in report for words in ("Other threads of frontend0", "tokenize_prompt", "create_chat_completion"))
    assert re.search("completions was (un)?answered", report)
    assert "Say something" not in report


def test_a_stuck_grammar_does_not(bench):
    trial = bench.try_place(bench.place_named("._create_grammar"))

    assert (trial.misses, trial.verdict, trial.was_drained, trial.is_in_stacks) == ([], "request_stalled", False, True)


@pytest.mark.parametrize("kind", get_args(CanaryKind))
def test_each_kind_of_canary_is_answered_and_seen_to_arrive(bench, kind):
    def arrived():
        [deployment] = JournalFolder(bench.server.folder / "journals").read().deployments
        return deployment.by_name["frontend0"].outcomes.canaries

    before = arrived()

    assert canaries.send(bench.server.vllm_url, None, 10, kind).result == "answered"
    assert arrived() > before
