"""The drill on real vLLM. `scripts/scorecard --drill` has the longer trial."""

import itertools
import shlex

import pytest

from tests.scorecard import drills as trial
from tests.support.processes import stallscope
from tests.vllm.drills import AT_ONCE, StepFaults, bundle_of, drill, lengths
from tests.vllm.environments import CURRENT
from tests.vllm.known_bugs import drafting_server, eagle
from tests.vllm.plugins import step_faults
from tests.vllm.servers import SMALL_LLM, TP_ASYNC, Server

pytestmark = pytest.mark.thorough


def seed_of(words):
    return next(seed for seed in itertools.count() if step_faults.chosen(seed)[0] == words)


@pytest.mark.parametrize("patches", ["off", "auto"])
@pytest.mark.parametrize(
    "bug", [pytest.param(bug, marks=pytest.mark.release(release)) for bug, (release, _) in trial.BUGS.items()]
)
def test_it_finds_a_known_bug_only_without_its_patch(tmp_path, bug, patches):
    assert trial.run(tmp_path, [f"{bug}:{patches}"], 0, 1)


@pytest.mark.release("0.11.0")
def test_it_finds_a_crash_that_the_catalogue_lacks(tmp_path):
    """Up to 0.11.0, EAGLE takes -1 for the next token of a partial prefill in a step that has no drafts."""
    with drafting_server(tmp_path, "0.11.0", eagle(3)) as server:
        [found] = drill(server, "--shape", "chunk-boundaries")["found"]

    assert (found["verdict"], found["known_bug"]) == ("rank_failed", None)
    assert "IndexError in embedding" in found["summary"]
    assert any(r["computed_tokens"] + r["scheduled_tokens"] < r["prompt_tokens"] for r in found["requests"])


@pytest.mark.release(CURRENT)
def test_a_mismatch_that_does_not_hang_is_found_with_its_requests_and_reproduced(tmp_path):
    """The first server also has an API key and no tokenizer, and at first somebody else's request."""
    seed = seed_of("has a request with top-k, and has several requests")
    faults, key = StepFaults(tmp_path / "first"), {"VLLM_API_KEY": "SECRET"}
    flags = [*TP_ASYNC, "--skip-tokenizer-init"]
    with Server(tmp_path / "first", flags, variables=faults.variables | key, faults=True) as server:
        body = {"model": "tiny", "prompt": [5], "max_tokens": 1000, "ignore_eos": True}
        other = server._send("/v1/completions", body, {"Authorization": "Bearer SECRET"})
        refused = stallscope("drill", server.vllm_url, env=server.env)
        assert (refused.returncode, "has other traffic" in refused.stderr) == (2, True)
        other.close()
        server.await_idle()
        clean = drill(server, *AT_ONCE)
        assert (clean["exit"], "text-and-chat" in clean["ran"]) == (0, False)

        faults.arm(seed, "wrong_dtype")
        result = drill(server, *AT_ONCE)
        [found] = result["found"]
        assert (result["exit"], found["verdict"], found["shape"]) == (1, "collective_mismatch", "top-k-top-p")
        assert lengths(found) == faults.struck()
        assert shlex.split(found["reproduce"])[-4:] == ["--shape", "top-k-top-p", "--seed", "0"]
        bundle = bundle_of(server, found)

    faults = StepFaults(tmp_path / "second")
    with Server(tmp_path / "second", TP_ASYNC, variables=faults.variables, faults=True) as server:
        assert drill(server, "--like", bundle)["same_cause"] is False
        faults.arm(seed, "wrong_dtype")
        assert drill(server, "--like", bundle, *AT_ONCE)["same_cause"] is True


@pytest.mark.release(CURRENT)
@pytest.mark.parametrize("fault", ["raise", "sigkill"])
def test_a_failure_lists_the_requests_of_its_step(tmp_path, fault):
    faults = StepFaults(tmp_path)
    with Server(tmp_path, TP_ASYNC, variables=faults.variables, faults=True) as server:
        faults.arm(seed_of("has exactly 5 requests"), fault)

        [found] = drill(server)["found"]

        assert (found["verdict"], found["culprits"], found["shape"]) == ("rank_failed", ["rank1"], "batch-sizes")
        assert lengths(found) == faults.struck()


@pytest.mark.release(CURRENT)
def test_a_script_can_use_its_engine_after_a_clean_drill(tmp_path):
    with trial.drilled_script(tmp_path, CURRENT, {"tensor_parallel_size": 2, "max_num_seqs": 8, **SMALL_LLM}) as job:
        result = job.result()

        assert (result["found"], result["cannot_tell"], result["tokens_after"]) == ([], None, [3])
        assert {"aborts", "structured-output", "prompt-at-the-limit", "mix-9"} <= set(result["ran"])
        assert job.incidents() == []
