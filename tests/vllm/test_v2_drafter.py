"""EAGLE with DP on the V2 model runner, which is the only runner from 0.34.0."""

import json

import pytest

from stallscope.sources.folder import JournalFolder
from tests.support.processes import ranks
from tests.vllm import environments
from tests.vllm.checks import verdict_of
from tests.vllm.environments import WITH_TRITON
from tests.vllm.known_bugs import assert_no_incident, diagnosis_of_hang
from tests.vllm.servers import DEV_MODE, DP, Server

pytestmark = [pytest.mark.release(WITH_TRITON), pytest.mark.thorough]

DRAFT_PASSES = 3
# V2 agrees on a batch once per step, so only a drafter with experts issues collectives of its own.
EAGLE_WITH_EXPERTS = {
    "architectures": ["EagleDeepSeekMTPModel"],
    "torch_dtype": "bfloat16",
    "n_routed_experts": 4,
    "n_shared_experts": None,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "first_k_dense_replace": 0,
    "norm_topk_prob": True,
}


def flags(folder):
    dense = json.loads((environments.models() / "eagle" / "config.json").read_text())
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(dense | EAGLE_WITH_EXPERTS))
    drafter = {"method": "eagle", "model": str(folder), "num_speculative_tokens": DRAFT_PASSES}
    return [
        *DP,
        *("--speculative-config", json.dumps(drafter), "--worker-extension-cls", "drafting.Extension"),
        *("--kernel-config", '{"enable_jit_warmup": false}'),  # Triton's interpreter would take minutes over it
    ]


def test_it_is_quiet_while_it_drafts_and_a_skipped_draft_pass_is_proved(tmp_path):
    with Server(tmp_path, flags(tmp_path / "drafter"), "moe", WITH_TRITON, DEV_MODE) as server:
        assert server.complete(tokens=3, replica=0)
        together = [server.complete_in_background(tokens=2 + replica, replica=replica) for replica in (0, 1)]
        assert all(request.text() for request in together)
        server.await_idle()

        healthy = assert_no_incident(server)
        one, other = ranks(healthy)
        assert one["collectives"] == other["collectives"]
        assert other["steps"]["real"] and other["steps"]["dummy"]
        [journals] = JournalFolder(tmp_path / "journals").read().deployments
        passes = {(step.target_passes, step.draft_passes) for rank in journals.core for step in rank.steps}

        server.rpc("skip_next_draft_pass", 1).answer()
        server.complete_in_background(tokens=3, replica=0)
        diagnosis = diagnosis_of_hang(server)

    assert passes == {(1, DRAFT_PASSES)}
    finding = diagnosis["findings"][0]
    assert verdict_of(finding) == ("collective_mismatch", "proved", ["rank1"])
    busy, idle = finding["divergence"]["sides"]
    assert (busy["step_kind"], busy["draft_pass"]) == ("real", DRAFT_PASSES)
    assert (idle["previous_step_kind"], idle["previous_draft_passes"]) == ("dummy", DRAFT_PASSES - 1)
