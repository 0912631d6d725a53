"""external-launcher-empty-step, and a patch that only some ranks would apply."""

import functools

import pytest

from tests.support.processes import by_name
from tests.vllm.environments import V2_RUNNER
from tests.vllm.known_bugs import (
    EXTERNAL_PROMPTS,
    EXTERNAL_TOKENS,
    SMALL,
    assert_no_incident,
    diagnosis_of_hang,
    external_launcher,
    on,
    patch_states,
)
from tests.vllm.servers import Program

BUG = "external-launcher-empty-step"


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory):
    @functools.cache
    def tokens(release):
        prompts = [prompt for each in EXTERNAL_PROMPTS for prompt in each]
        options = {"llm": {**SMALL, "max_model_len": 32}, "prompts": [prompts], "max_tokens": [max(EXTERNAL_TOKENS)]}
        with Program(tmp_path_factory.mktemp("one"), "generate.py", options, release) as job:
            outputs = job.result()["tokens"]
            assert job.finish() == 0
            assert job.from_journals()[1]["findings"] == []
        return [[output[:length]] for output, length in zip(outputs, EXTERNAL_TOKENS, strict=True)]

    return tokens


@on("0.11.0")
@pytest.mark.parametrize("mode", ["async", pytest.param("sync", marks=pytest.mark.thorough)])
def test_without_its_patch_the_bug_is_named(tmp_path, release, mode):
    with external_launcher(tmp_path, release, mode, patches="off") as job:
        diagnosis = diagnosis_of_hang(job)

    finding = diagnosis["findings"][0]
    assert by_name(diagnosis)["rank0"]["scheduler_output"]["total_num_scheduled_tokens"] == 0
    assert (finding["verdict"], finding["confidence"]) == ("collective_mismatch", "proved")
    assert (finding["known_bug"], finding["culprits"]) == (BUG, ["rank0"])


@on("0.11.0", "0.11.1", "0.12.0")
@pytest.mark.parametrize("mode", ["async", pytest.param("sync", marks=pytest.mark.thorough)])
def test_by_default_the_run_completes(tmp_path, release, mode, on_one_rank):
    expected = on_one_rank(release)
    with external_launcher(tmp_path, release, mode) as job:
        tokens = [job.result(rank)["tokens"] for rank in range(2)]
        diagnosis = assert_no_incident(job)
        assert job.finish() == 0

    assert tokens[1] == expected[1]
    assert mode == "sync" or tokens[0] == expected[0]  # rank 0 follows a grammar in the other mode
    assert by_name(diagnosis)["rank0"]["steps"]["empty"] > 0
    assert patch_states(diagnosis) == {BUG: "applied" if release == "0.11.0" else "not_needed"}


@on("0.11.0")
@pytest.mark.thorough
def test_a_patch_that_one_rank_lacks_goes_on_no_rank(tmp_path, release, on_one_rank):
    """Both ranks have their empty step at once, which works unpatched, and would hang with one rank patched."""
    expected = on_one_rank(release)[0]
    equal = {"prompts": [EXTERNAL_PROMPTS[0]] * 2, "max_tokens": [100, 100], "patches_off_on": 1}
    with external_launcher(tmp_path, release, "async", equal) as job:
        assert [job.result(rank)["tokens"] for rank in range(2)] == [expected, expected]
        job.diagnosis_when(lambda found: by_name(found)["rank0"]["steps"]["empty"] > 0)  # it is the last step
        diagnosis = assert_no_incident(job)

    [patch] = [each for each in diagnosis["patches"] if each["id"] == BUG]
    assert patch["state"] == "refused"
    assert "refused on rank0 (only 1 of 2 ranks" in patch["reason"]
    assert "off on rank1" in patch["reason"]
    assert "patches_differ" in [spot["code"] for spot in diagnosis["blind_spot_details"]]


def on_the_v2_runner(folder, **settings):
    """Only MoE replicas run in lockstep there."""
    llm = {"data_parallel_size": 2, "distributed_executor_backend": "external_launcher", "load_format": "dummy"}
    llm |= {"max_model_len": 32, "max_num_seqs": 4, "max_num_batched_tokens": 64, "kv_cache_memory_bytes": 64 << 20}
    options = {"model": "moe", "llm": {**llm, "async_scheduling": True}, "prompts": EXTERNAL_PROMPTS}
    return Program(folder, "generate.py", {**options, "max_tokens": EXTERNAL_TOKENS}, V2_RUNNER, ranks=2, **settings)


@pytest.mark.release(V2_RUNNER)
def test_the_v2_runner_has_the_bug_too(tmp_path):
    with on_the_v2_runner(tmp_path, patches="off") as job:
        diagnosis = diagnosis_of_hang(job)

    assert diagnosis["deployments"][0]["runner"] == "vllm.v1.worker.cpu.model_runner.CPUModelRunner"
    assert diagnosis["deployments"][0]["config"]["runner"] == "v2"
    assert (diagnosis["findings"][0]["known_bug"], diagnosis["findings"][0]["culprits"]) == (BUG, ["rank0"])


@pytest.mark.release(V2_RUNNER)
def test_patched_the_v2_runner_completes(tmp_path):
    with on_the_v2_runner(tmp_path) as job:
        assert [len(job.result(rank)["tokens"][0]) for rank in range(2)] == [32 - 23, 20]
        diagnosis = assert_no_incident(job)

    assert diagnosis["deployments"][0]["config"]["runner"] == "v2"
    assert by_name(diagnosis)["rank0"]["steps"]["empty"] > 0
    assert patch_states(diagnosis) == {BUG: "applied"}
