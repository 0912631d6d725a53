"""The bug report is public. Each test plants something private where it could leak from."""

import json
import shlex
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from stallscope import api
from stallscope.model.diagnosis import DIAGNOSIS
from stallscope_exporters import bug_report, report
from stallscope_probe.hooks.vllm import setup
from tests.support.incidents import FORMATS, stored_incident
from tests.support.processes import stallscope
from tests.support.sidecars import SteppedSidecar, later, with_wrong_dtype
from tests.support.stories import at_rest, beats, loses


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("Qwen/Qwen3-8B -tp 8 --max-model-len=32k --enforce-eager -O3", None),
        ("m --dtype bfloat16 --gpu_memory_utilization 0.9 --cuda-graph-sizes 1 2 -cc.cudagraph_mode=NONE", None),
        ("m --api-key 1234 hunter2 --hf-token=hf_x", "m --api-key REDACTED REDACTED --hf-token=REDACTED"),
        ("m --api-key '-k 1' -kSECRET", "m --api-key REDACTED REDACTED"),
        ("m --host gpu7 --data-parallel-address 10.0.0.7", "m --host REDACTED --data-parallel-address REDACTED"),
        ("m --an-option-of-the-future secret", "m --an-option-of-the-future REDACTED"),
        ("m --hf-overrides.secret=x", "m --hf-overrides.REDACTED=REDACTED"),
        ("--model /mnt/gpu7/alice/llama/ --config /home/a.yaml", "--model llama --config REDACTED"),
        ("https://alice:hunter2@gpu7/llama.gguf?signature=x", "llama.gguf"),
        ("/root/hub/models--Qwen--Qwen3-8B/snapshots/5e1f", "Qwen/Qwen3-8B"),
        (
            """m -sc '{"method": "eagle", "model": "s3://private/draft", "num_speculative_tokens": 3}'""",
            """m -sc '{"method": "eagle", "model": "draft", "num_speculative_tokens": 3}'""",
        ),
        (
            """m --kv-transfer-config '{"kv_role": "kv_both", "kv_ip": "gpu7", "extra": {"password": 1}}'""",
            """m --kv-transfer-config '{"kv_role": "kv_both", "kv_ip": "REDACTED", "extra": "REDACTED"}'""",
        ),
        ("m --kv-transfer-config '{secret'", "m --kv-transfer-config REDACTED"),
    ],
)
def test_the_probe_records_only_the_values_that_are_listed_as_safe(given, shown):
    recorded = setup.command(["/home/alice/venv/bin/vllm", "serve", *shlex.split(given)])

    assert recorded == ["vllm", "serve", *shlex.split(shown or given)]


def test_only_the_command_of_vllms_own_server_is_recorded():
    module = "/venv/vllm/entrypoints/openai/api_server.py"

    assert setup.command([module, "-tp", "2"]) == ["python", "-m", "vllm.entrypoints.openai.api_server", "-tp", "2"]
    assert setup.command(["train.py", "serve", "--hunter2"]) == []


def test_the_probe_records_only_the_variables_that_are_listed_as_safe():
    safe = {"NCCL_P2P_DISABLE": "1", "NCCL_ALGO": "^NVLS", "VLLM_ATTENTION_BACKEND": "FLASHINFER"}
    safe |= {"VLLM_RPC_TIMEOUT": "10000", "CUDA_VISIBLE_DEVICES": "0,1"}
    private = {"VLLM_API_KEY": "1", "HF_TOKEN": "hf_x", "VLLM_HOST_IP": "10.0.0.7", "NCCL_RAS_ADDR": "gpu7:1"}
    private |= {"VLLM_CACHE_ROOT": "/home/alice", "VLLM_GPU7_SERVICE_PORT": "8000", "STALLSCOPE_TOKEN": "x"}

    assert setup.variables(safe | private) == safe


def test_the_report_has_what_vllms_maintainers_ask_for(a_job, monkeypatch):
    cuda = SimpleNamespace(nccl=SimpleNamespace(version=lambda: (2, 27, 5)))
    model = SimpleNamespace(model="Qwen/Qwen3-8B", hf_config=SimpleNamespace(architectures=["Qwen3ForCausalLM"]))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", SimpleNamespace(version=SimpleNamespace(cuda="12.8"), cuda=cuda))
        patch.setattr(sys, "argv", ["vllm", "serve", "Qwen/Qwen3-8B", "-tp", "2", "--api-key", "hunter2"])
        patch.setenv("NCCL_P2P_DISABLE", "1")
        versions = {"vllm": "0.35.0", "torch": "2.13.0", **setup.library_versions()}
        recorded = setup.of(SimpleNamespace(model_config=model))
    job = a_job(tp=2)
    job.frontend.journal.add_fact("identity", setup=recorded)
    for rank in job.ranks:
        rank.journal.add_fact("identity", versions=versions, gpu_name="NVIDIA H100", setup={"model": "Qwen/Qwen3-8B"})
    sidecar = SteppedSidecar(with_wrong_dtype(job))
    [cause] = sidecar.step_until_stored()["findings"]

    text = sidecar.http.get(f"/incidents/{cause['incident']}?format=markdown").text

    expected = [
        "### Your current environment",
        "Model: Qwen/Qwen3-8B (Qwen3ForCausalLM)",
        "vLLM: 0.35.0\nPyTorch: 2.13.0\nCUDA: 12.8\nNCCL: 2.27.5",
        "GPUs: 2 x NVIDIA H100",
        "NCCL_P2P_DISABLE=1",
        "### 🐛 Describe the bug",
        "rank1 changed the all-reduce at embedding",
        f"Fingerprint: `{cause['fingerprint']}`",
        "vllm serve Qwen/Qwen3-8B -tp 2 --api-key REDACTED",
        "<summary>Stack of rank0, rank1",
    ]
    assert [part for part in expected if part not in text] == []


def test_a_stalled_requests_id_is_in_the_operators_report_only(a_job):
    job = at_rest(a_job(tp=2))
    loses(job.engines[0], requests=3, lost=1, last_token=70)
    beats(job, 70)
    with later(70):
        sidecar = SteppedSidecar(job)
        sidecar.step_until_stored()
        own, public = (sidecar.http.get(f"/diagnose?format={form}").text for form in ("text", "markdown"))

    assert "Request r0 in engine0" in own
    assert "r0" not in public
    assert "1 request(s) in the state WAITING_FOR_REMOTE_KVS" in public


def test_nothing_private_comes_through_names_paths_or_error_texts():
    stored = stored_incident(host="gpu7.corp.example", gpu="GPU-private")["diagnosis"]
    name = stored["deployments"][0]["name"]
    stored = json.loads(json.dumps(stored).replace(f'"{name}"', '"private-name"'))
    [deployment], cause = stored["deployments"], stored["findings"][0]
    path = {"function": "load", "file": "/home/private/GPU7/plugin_gpu7.py", "line": 1}
    cause["summary"] += " It was seen in load (plugin_gpu7.py:1) on gpu7.corp.example. @everyone <img src=x>"
    cause["divergence"]["departure"]["call_site"] = [path]
    stored["stack_groups"][0]["stack"].insert(0, path)
    stored["blind_spots"] = deployment["blind_spots"] = ["cannot reach private:9828"]
    deployment["nccl_ras"] = "rank 1 on private"
    deployment["canary"] = {"result": "refused", "route": "/private", "sent": 0, "seconds": 1, "detail": "private"}
    deployment["config"]["kv_connector"] = "redis://private"
    for process in stored["processes"]:
        process["scheduler_output"] = {"num_scheduled_tokens": {"cmpl-private": 1}, "total_num_scheduled_tokens": 1}
    diagnosis = DIAGNOSIS.validate_python(stored)

    text = bug_report.markdown(diagnosis)

    assert "cmpl-private" in report.text(diagnosis)
    assert [word for word in ("private", "gpu7", "corp", "/home", " @everyone", " <img") if word in text.lower()] == []
    assert "load (plugin_HOST.py:1)" in text
    assert "(vllm/model_executor/" in text


def test_a_report_from_a_log_quotes_none_of_its_errors():
    diagnosis = api.explain(FORMATS.parent / "samples" / "cases" / "written-raised-and-exited" / "compose.log")
    cause = replace(diagnosis.findings[0], summary="rank1 raised OSError: cannot reach private:80.")

    text = bug_report.markdown(replace(diagnosis, findings=(cause,)))

    assert "private" not in text
    assert "- Errors: OSError" in text
    assert [quote for quote in diagnosis.quotes if quote.text in text] == []


def test_explain_gives_a_bug_report_for_a_bundle_of_an_earlier_release():
    done = stallscope("explain", "--bug-report", FORMATS / "1" / "bundle.tar.gz")

    assert "Model: not recorded\nvLLM: 0.35.0" in done.stdout
    assert "The launch command was not recorded." in done.stdout
