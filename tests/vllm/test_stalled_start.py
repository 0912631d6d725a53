"""One start that is blocked in several places in turn. `scripts/scorecard --starts` tries many, chosen by seed."""

import time

import pytest

from tests.vllm.blocked_starts import BlockedStart
from tests.vllm.environments import COMPILING, CURRENT
from tests.vllm.places import Place
from tests.vllm.servers import EAGER, ON_CPU_RUNNER, SPAWN, TP_ASYNC, Server

# In the order of the start, each with its culprit and with words of its summary.
BLOCKS = {
    Place("MainProcess", "entrypoints/cli/serve.py", "ServeSubcommand.cmd", 0): ("frontend0", "serve.py"),
    Place("MainProcess", "config/model.py", "ModelConfig.__post_init__", 0): ("frontend0", "model.py"),
    Place("VllmWorker-1", "v1/worker/cpu_worker.py", "CPUWorker.init_device", 0): (
        "rank1",
        "rank0 waits at the rendezvous",
    ),
    Place("VllmWorker-0", "model_executor/model_loader/default_loader.py", "DefaultModelLoader.load_weights", 0): (
        "rank0",
        "is loading the model's weights",
    ),
}


@pytest.mark.release(CURRENT)
def test_each_block_is_found_with_its_process_and_frame_and_the_start_goes_on(tmp_path):
    start = BlockedStart(tmp_path, TP_ASYNC, list(BLOCKS))
    with start.server as server:
        trials = list(start.trials())
        assert server.log.count("is on: it records") == 1
        assert server.complete()
        server.status_becomes("healthy")
        assert server.get("/ready").status_code == 200

    assert [trial.place for trial in trials] == list(BLOCKS)
    for trial, (culprit, words) in zip(trials, BLOCKS.values(), strict=True):
        assert trial.has_frame
        assert (trial.finding["verdict"], trial.finding["culprits"]) == ("startup_stalled", [culprit])
        assert words in trial.finding["summary"]
    assert start.false_findings == []


@pytest.mark.release(COMPILING)
@pytest.mark.thorough
def test_a_start_with_spawned_processes_and_a_cold_compile_gives_no_finding(tmp_path):
    variables = {**SPAWN, "VLLM_CACHE_ROOT": tmp_path / "cache", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor"}
    with Server(tmp_path, ON_CPU_RUNNER, release=COMPILING, variables=variables, hang_seconds=5) as server:
        assert "saved AOT compiled function" in server.log
        assert server.incidents() == []


@pytest.mark.release(CURRENT)
@pytest.mark.thorough
def test_the_rust_front_end_is_ready_at_once_and_its_idle_parent_is_no_stalled_start(tmp_path):
    variables = {"VLLM_USE_RUST_FRONTEND": "1"}
    with Server(tmp_path, [*EAGER, *ON_CPU_RUNNER], variables=variables, hang_seconds=5) as server:
        server.until(lambda: server.get("/ready").status_code == 200, seconds=5)
        time.sleep(7)

        assert server.diagnose()["status"] == "healthy"
        assert server.incidents() == []
