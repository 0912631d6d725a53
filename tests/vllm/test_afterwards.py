"""Real hangs of vLLM, looked at afterwards: their history, and their bug report."""

import json
import socket

import pytest

from tests.support.processes import has_evidence, stallscope
from tests.vllm.environments import CURRENT
from tests.vllm.servers import TP, TP_ASYNC, Server

pytestmark = [pytest.mark.release(CURRENT), pytest.mark.thorough]

# A step has five all-reduces: the embedding's, then attention's and the MLP's in each of two layers.
STARTS = [("Attention", 0, 5 + 1, TP), ("MLP", 1, 5 + 2, TP), ("Attention", 1, 5 + 3, TP_ASYNC), ("MLP", 0, 5 + 4, TP)]
VARIABLES = {"HF_TOKEN": "hf_SECRET", "NCCL_P2P_DISABLE": "1", "STALLSCOPE_NODE": "node-12"}


def test_two_causes_with_one_verdict_on_different_ranks_in_four_starts_give_two_groups(tmp_path):
    for start, (layer, rank, after, flags) in enumerate(STARTS):
        flags = [*flags, "--ssl-ca-certs", "/SECRET/ca.pem"]  # noqa: PLW2901
        with Server(tmp_path / str(start), flags, variables=VARIABLES, faults=True) as server:
            server.complete()
            server.order("skip_all_reduce", rank, after)
            server.complete_in_background(request_id="SECRET-ID")
            [cause, *_] = server.diagnosis_when(has_evidence)["findings"]
            server.until(lambda server=server: server.stored_incidents())
            own, public = (server.get(f"/diagnose?format={form}").text for form in ("text", "markdown"))
            (tmp_path / f"report-{start}.md").write_text(public)
            assert server.metric("incident_info", fingerprint=cause["fingerprint"]) == [1]

        assert cause["culprits"] == [f"rank{rank}"]
        assert f"called from Llama{layer}.forward" in cause["summary"]
        assert "SECRET-ID" in own
        public = public.replace("stallscope drill http://127.0.0.1:8000", "")  # every report gives this address
        assert [word for word in ("SECRET", "node-12", str(tmp_path), "127.0.0.1") if word in public] == []
        assert socket.gethostname() not in public.split()
        for part in ("Model: llama (LlamaForCausalLM)", f"vLLM: {CURRENT}", "PyTorch: 2.", "NCCL_P2P_DISABLE=1"):
            assert part in public
        assert "vllm serve llama --host REDACTED --port REDACTED" in public

    groups = json.loads(stallscope("history", "--json", *tmp_path.glob("*/state")).stdout)["groups"]

    assert [(group["count"], group["in_common"]) for group in groups] == [(2, ["all 2 on node-12"])] * 2
    assert {"Attention" in group["summary"] for group in groups} == {True, False}
