"""eagle-dp-dummy-run and drafter-skipped-near-max-len."""

import functools

import pytest

from tests.support.processes import ranks
from tests.vllm.known_bugs import (
    NEAR_THE_LIMIT,
    SERVE_SMALL,
    SHORT,
    assert_no_incident,
    diagnosis_of_hang,
    drafting_server,
    eagle,
    on,
    patch_states,
)
from tests.vllm.servers import BareServer

DUMMY_RUN, SKIPPED = "eagle-dp-dummy-run", "drafter-skipped-near-max-len"
EXPECTED_PATCHES = {
    "0.10.2": {DUMMY_RUN: "applied", SKIPPED: "not_needed"},
    "0.11.0": {DUMMY_RUN: "applied", SKIPPED: "applied"},
    "0.11.1": {DUMMY_RUN: "applied", SKIPPED: "applied"},
    "0.12.0": {DUMMY_RUN: "not_needed", SKIPPED: "applied"},
}
REQUESTS = (SHORT, NEAR_THE_LIMIT)


@pytest.fixture(scope="module")
def without_speculation(tmp_path_factory):
    """MiMo's weights are the Llama's, with biases of zero, so one answer serves both."""

    @functools.cache
    def answers(release):
        with BareServer(tmp_path_factory.mktemp("bare"), SERVE_SMALL, release=release) as server:
            return [server.complete(*request) for request in REQUESTS]

    return answers


def assert_completes(server, release, expected):
    assert len(set(expected[0].split())) > 4
    assert [server.complete(*request) for request in REQUESTS] == expected
    together = [server.complete_in_background(*request) for request in REQUESTS * 2]
    assert [request.text() for request in together] == expected * 2
    server.await_idle()
    diagnosis = assert_no_incident(server)
    assert patch_states(diagnosis) == EXPECTED_PATCHES[release]
    assert all(process["steps"]["dummy"] for process in diagnosis["processes"] if "worker" in process["roles"])


@on("0.10.2", "0.11.0", "0.11.1")
def test_without_its_patch_the_short_dummy_run_is_named_at_the_first_bad_step(tmp_path, release):
    with drafting_server(tmp_path, release, eagle(3), patches="off") as server:
        server.complete_in_background(*SHORT)
        diagnosis = diagnosis_of_hang(server)
        # Its stacks are taken again once it hangs, many steps after the proof.
        server.diagnosis_when(lambda hung: all("all_reduce" in str(rank["stack"]) for rank in ranks(hung)))
        assert server.from_stacks() == (1, "deadlock", ["rank0", "rank1"], DUMMY_RUN)

    finding = diagnosis["findings"][0]
    assert (finding["verdict"], finding["confidence"], finding["known_bug"]) == ("step_skew", "proved", DUMMY_RUN)
    assert "draft pass 2 of 3" in finding["summary"]
    assert "0.12.0 fixes it" in finding["advice"]
    busy, idle = sorted(finding["divergence"]["sides"], key=lambda side: side["opens_step"])
    assert (busy["step"], idle["step"], idle["step_kind"]) == (1, 2, "dummy")
    assert finding["culprits"] == idle["processes"]


@on("0.11.0", "0.12.0")
def test_without_its_patch_the_skipped_drafter_is_named(tmp_path, release):
    with drafting_server(tmp_path, release, eagle(3), patches=DUMMY_RUN) as server:
        server.complete_in_background(*NEAR_THE_LIMIT)
        diagnosis = diagnosis_of_hang(server)

    finding = diagnosis["findings"][0]
    assert (finding["confidence"], finding["known_bug"]) == ("proved", SKIPPED)
    [busy] = [process["name"] for process in diagnosis["processes"] if process["steps"]["real"]]
    assert finding["culprits"] == [busy]
    assert patch_states(diagnosis)[SKIPPED] == "off"


@on("0.10.2", "0.11.0", "0.11.1", "0.12.0")
@pytest.mark.parametrize("tokens", [pytest.param(2, marks=pytest.mark.thorough), 8])
def test_patched_eagle_completes(tmp_path, release, tokens, without_speculation):
    expected = without_speculation(release)
    with drafting_server(tmp_path, release, eagle(tokens)) as server:
        assert_completes(server, release, expected)


@on("0.11.0")
@pytest.mark.thorough
def test_patched_mtp_completes(tmp_path, release, without_speculation):
    expected = without_speculation(release)
    with drafting_server(tmp_path, release, {"method": "mtp", "num_speculative_tokens": 3}, "mimo") as server:
        assert_completes(server, release, expected)


@on("0.11.0")
@pytest.mark.thorough
def test_patched_tree_drafting_completes(tmp_path, release, without_speculation):
    expected = without_speculation(release)
    six_tokens_on_two_levels = eagle(6, speculative_token_tree="[(0,), (1,), (0, 0), (0, 1), (1, 0), (1, 1)]")
    with drafting_server(
        tmp_path, release, six_tokens_on_two_levels, variables={"NOGPU_TREE_ATTENTION": "1"}
    ) as server:
        assert_completes(server, release, expected)
