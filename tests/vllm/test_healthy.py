"""Never cry wolf, never harm: healthy vLLM under `stallscope run`."""

import json
import os
import shutil
import signal

import pytest

from stallscope.sources.folder import JournalFolder
from tests.support.processes import stallscope
from tests.vllm.checks import assert_in_step, assert_traffic_and_idleness_are_healthy, traffic
from tests.vllm.environments import COMPILING, CURRENT
from tests.vllm.servers import DP, ON_CPU_RUNNER, PP, SPAWN, TP, TP_ASYNC, Program, Server


def keep_journals(server):
    """A clean stop removes them, and links keep their content."""
    shutil.copytree(server.folder / "journals", server.folder / "kept", copy_function=os.link)


def assert_ended_without_incident(server):
    assert list((server.folder / "journals").iterdir()) == []
    done = stallscope("diagnose", "--json", "--dir", server.folder / "kept")
    diagnosis = json.loads(done.stdout)
    assert (done.returncode, diagnosis["status"], diagnosis["findings"]) == (0, "healthy", [])
    assert [each["phase"] for each in diagnosis["deployments"]] == ["stopped"]
    assert server.stored_incidents() == []


@pytest.mark.release(CURRENT)
@pytest.mark.parametrize(
    ("model", "flags", "group", "stop"),
    [
        pytest.param("llama", TP_ASYNC, "tp", "group", id="tp-async", marks=pytest.mark.thorough),
        pytest.param("llama", PP, "pp", "ctrl-c", id="pp"),
        pytest.param("moe", DP, "dp", "server", id="moe-dp", marks=pytest.mark.thorough),
    ],
)
def test_traffic_idleness_and_a_stop_are_healthy(tmp_path, model, flags, group, stop):
    with Server(tmp_path, flags, model, variables=None if group == "pp" else SPAWN) as server:
        diagnosis = assert_traffic_and_idleness_are_healthy(server, group)
        assert diagnosis["deployments"][0]["config"]["async_scheduling"]

        # In the middle of a request, as in production.
        server.complete_in_background(tokens=900)
        steps = sum(server.metric("steps_total", kind="real"))
        server.until(lambda: sum(server.metric("steps_total", kind="real")) > steps + 4)
        keep_journals(server)
        if stop == "server":
            server.stop()
        else:
            server.stop_group(signal.SIGINT if stop == "ctrl-c" else signal.SIGTERM)
        assert_ended_without_incident(server)
        [ended] = JournalFolder(tmp_path / "kept").read().deployments
        [front_end] = (process for process in ended.processes if process.identity.root)
        assert min(front_end.marks, key=lambda mark: mark.at).cause == "signal"


@pytest.mark.release(CURRENT)
@pytest.mark.thorough
def test_an_idle_server_that_is_stopped_exits_with_0(tmp_path):
    # Spawned, for the exit status. Forked workers inherit the listening socket, so at a stop vLLM looks up who still
    # holds its port, and exits with 1 if that worker dies during the lookup.
    with Server(tmp_path, TP, variables=SPAWN) as server:
        traffic(server)
        assert_in_step(server, "tp")
        keep_journals(server)
        assert server.stop() == 0, server.log[-8000:]
        assert_ended_without_incident(server)


@pytest.mark.release(CURRENT)
@pytest.mark.parametrize(
    ("model", "layout", "group", "ends_itself"),
    [
        ("llama", "tensor_parallel_size", "tp", False),
        ("moe", "data_parallel_size", "dp", True),
    ],
)
@pytest.mark.thorough
def test_the_external_launcher_is_healthy(tmp_path, model, layout, group, ends_itself):
    llm = {
        layout: 2,
        "distributed_executor_backend": "external_launcher",
        "load_format": "dummy",
        "max_model_len": 32,
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 64 << 20,
        "compilation_config": {"custom_ops": ["none"]},
    }
    lengths = [100, 7] if group == "dp" else [12, 12]
    options = {"model": model, "llm": llm, "prompts": [["w5 w6 w7"]] * 2, "max_tokens": lengths}
    with Program(tmp_path, "generate.py", options, ranks=2) as job:
        assert len(job.result(1)["tokens"][0]) == lengths[1]
        job.result(0)
        diagnosis = assert_in_step(job, group)
        assert "vllm.v1.worker" in diagnosis["deployments"][0]["runner"]
        keep_journals(job)
        if ends_itself:
            assert job.finish() == 0
        else:
            job.stop()  # torchrun passes SIGTERM on to ranks that have no handler for it
        assert_ended_without_incident(job)


@pytest.mark.release(COMPILING)
@pytest.mark.thorough
def test_a_compiled_model_serves_and_lists_its_blind_spot(tmp_path):
    with Server(tmp_path, ["-tp", "2", *ON_CPU_RUNNER], release=COMPILING) as server:
        assert len(set(server.complete(tokens=24).split())) > 4
        diagnosis = assert_in_step(server, "tp")
        assert diagnosis["deployments"][0]["config"]["compile_mode"] > 0
        assert "AOT compil" in server.log  # saved by a first run, and loaded by later ones
        assert any("torch.compile" in spot for spot in diagnosis["blind_spots"])
