"""The set-ups in which the known bugs show, on the official wheels that have them."""

import json

import pytest

from tests.support.processes import has_evidence
from tests.vllm import environments
from tests.vllm.servers import START_SECONDS, Program, Server

MAX_LENGTH = 64
SMALL = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 128, "swap_space": 0}
SERVE_SMALL = ["--dtype", "float32", "--enforce-eager", "--max-num-batched-tokens", "128", "--swap-space", "0"]
SERVE_SMALL += ["--max-model-len", str(MAX_LENGTH), "--disable-log-stats"]

SHORT = ("w5 w6 w7", 8)
NEAR_THE_LIMIT = (" ".join(f"w{i}" for i in range(20, 70)), 14)


def on(*releases):
    return pytest.mark.parametrize("release", [pytest.param(r, marks=pytest.mark.release(r)) for r in releases])


def medusa(folder, release, tp, *, speculates=True, **settings):
    heads = str(environments.models() / "medusa")
    llm = {**SMALL, "tensor_parallel_size": tp, "distributed_executor_backend": "mp", "max_model_len": 128}
    if speculates and release.startswith("0.6."):
        llm |= {"speculative_model": heads, "num_speculative_tokens": 2}
    elif speculates:
        llm |= {"speculative_config": {"model": heads, "num_speculative_tokens": 2}}
    options = {"llm": {**llm, "disable_custom_all_reduce": True}, "prompts": [["w5 w6 w7", "w9 w200"]]}
    return Program(folder, "generate.py", {**options, "max_tokens": [12], "medusa": True}, release, **settings)


def eagle(tokens, **more):
    return {"method": "eagle", "model": str(environments.models() / "eagle"), "num_speculative_tokens": tokens, **more}


def drafting_server(folder, release, drafter, model="llama", **settings):
    flags = ["-dp", "2", *SERVE_SMALL, "--speculative-config", json.dumps(drafter)]
    return Server(folder, flags, model, release, **settings)


EXTERNAL_PROMPTS = [["w5 w6 w7" + " w8" * 20], ["w5 w6 w7"]]
EXTERNAL_TOKENS = [100, 20]


def external_launcher(folder, release, mode, options=None, **settings):
    """Rank 0 has an empty step: under async scheduling as it reaches the length limit, or as a grammar compiles."""
    llm = {**SMALL, "data_parallel_size": 2, "distributed_executor_backend": "external_launcher", "max_model_len": 32}
    chosen = {"llm": {**llm, "async_scheduling": mode == "async"}, "slow_grammar_on": 0 if mode == "sync" else None}
    chosen |= {"prompts": EXTERNAL_PROMPTS, "max_tokens": EXTERNAL_TOKENS, **(options or {})}
    return Program(folder, "generate.py", chosen, release, ranks=2, **settings)


def diagnosis_of_hang(job):
    """From the sidecar, or from its stored incident where gloo aborted and `stallscope run` has ended."""

    def stored():
        incidents = job.stored_incidents()
        return incidents and has_evidence(incidents[0]["diagnosis"]) and incidents

    [incident] = job.until(stored, START_SECONDS / 2)
    return incident["diagnosis"]


def patch_states(diagnosis):
    """Of the patches that have anything to do with this server."""
    own = (each for each in diagnosis["patches"] if each["code"] != "other_config")
    of_any_layout = ("shm-lost-wakeup", "kv-null-block", "dp-duplicate-resume")
    return {
        each["id"]: each["state"] for each in own if each["id"] not in of_any_layout or each["code"] != "other_release"
    }


def assert_no_incident(job):
    diagnosis = job.diagnose()
    assert (diagnosis["status"], diagnosis["findings"], job.incidents()) == ("healthy", [], [])
    assert "no longer recording" not in job.log
    return diagnosis
