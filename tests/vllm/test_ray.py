"""vLLM on real Ray is watched as it is on multiprocessing."""

import json
import os
import signal
import tempfile

import pytest

from stallscope.cli import probe_folder
from tests.support.processes import Job, Sidecar, by_name, ranks, stallscope
from tests.vllm import environments, offline_ray
from tests.vllm.checks import assert_in_step, assert_is_watched, gist, says, traffic, undo
from tests.vllm.environments import CURRENT
from tests.vllm.known_bugs import on
from tests.vllm.offline_ray import Cluster
from tests.vllm.servers import (
    RAY_DP,
    RAY_GRAPH,
    RAY_GRAPH_VARIABLES,
    RAY_TP,
    SMALL_LLM,
    SPAWN,
    START_SECONDS,
    Program,
    Script,
    Server,
)

pytestmark = offline_ray.ON_LOOPBACK
current = pytest.mark.release(CURRENT)


@pytest.fixture
def on_ray():
    """vLLM starts a Ray of its own."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        yield offline_ray.variables(scratch)


@pytest.fixture
def probe(tmp_path):
    probe_folder.write(tmp_path / "probe")
    return tmp_path / "probe"


def assert_a_stuck_rank_is_named(server, from_stacks="rank1"):
    server.order("stuck_in_step", 1)
    request = server.complete_in_background(tokens=4)
    assert gist(says(server, "rank1 was seen in stuck_in_user_code")) == [("rank_stalled", ["rank1"])]
    assert server.from_stacks()[:3] == (1, "rank_stalled", [from_stacks])
    undo(server, request)


@pytest.mark.thorough
@current
def test_the_executor_in_a_cluster_that_was_started_beforehand(tmp_path, probe):
    with Cluster(tmp_path, probe) as ray, Server(tmp_path, RAY_TP, variables=ray.variables, faults=True) as server:
        traffic(server)
        assert list(by_name(assert_in_step(server, "tp"))) == ["rank0", "rank1", "engine0", "frontend0"]
        assert_a_stuck_rank_is_named(server)

        server.order("skip_all_reduce", 1, after=7)
        server.complete_in_background(tokens=50)
        assert gist(server.status_becomes("hung"))[0] == ("collective_mismatch", ["rank1"])


@current
@pytest.mark.thorough
@pytest.mark.parametrize("killed", [False, True], ids=["stopped", "worker-killed"])
def test_the_executor_on_a_ray_of_its_own_ends(tmp_path, on_ray, killed):
    with Server(tmp_path, RAY_TP, variables=on_ray) as server:
        traffic(server)
        processes = by_name(assert_in_step(server, "tp"))
        if killed:
            os.kill(processes["rank1"]["pid"], signal.SIGKILL)
            server.wait()
        else:
            server.stop()

        causes = [gist(each["diagnosis"])[0] for each in server.stored_incidents()]
        assert causes == [("rank_failed", ["rank1"])] * killed


@current
@pytest.mark.thorough
def test_ray_dp_serves_and_stops_with_no_incident(tmp_path, on_ray):
    with Server(tmp_path, RAY_DP, "moe", variables=on_ray) as server:
        assert all(server.complete(replica=replica) for replica in (0, 1))

        server.await_idle()
        diagnosis = server.diagnose()
        assert (diagnosis["status"], len(diagnosis["deployments"])) == ("healthy", 1)
        assert [(each["name"], each["steps"]["real"] >= 8) for each in ranks(diagnosis)] == [
            ("rank0", True),
            ("rank1", True),
        ]
        server.stop()
        assert server.stored_incidents() == []


@current
@pytest.mark.thorough
def test_ray_dp_in_a_cluster_that_was_started_beforehand(tmp_path, probe):
    with Cluster(tmp_path, probe) as ray, Server(tmp_path, RAY_DP, "moe", variables=ray.variables) as server:
        assert server.complete(replica=0)
        server.await_idle()
        diagnosis = server.status_becomes("healthy")
        assert (len(diagnosis["deployments"]), server.incidents()) == (1, [])
        assert by_name(diagnosis).keys() >= {"rank0", "rank1", "engine0", "engine1", "frontend0"}

        server.order("skip_dummy_step", 1, after=5)
        server.complete_in_background(tokens=100, replica=0)
        [(verdict, culprits), *_] = gist(server.status_becomes("hung"))
        assert (verdict in ("step_skew", "deadlock"), culprits) == (True, ["rank1"])
        assert server.from_stacks()[:3] == (1, "deadlock", ["rank1"])


@current
@pytest.mark.thorough
def test_the_probe_comes_from_a_runtime_env(tmp_path, probe):
    steps, llm = ["load", "generate", "await last", "generate"], {"distributed_executor_backend": "ray"}
    with Cluster(tmp_path) as ray:
        more = {"runtime_env": {"env_vars": {"PYTHONPATH": f"{probe}:{ray.variables['PYTHONPATH']}"}}}
        with Script(tmp_path, steps, llm, more, {**ray.variables, **SPAWN}) as job:
            assert len(assert_is_watched(job)["deployments"]) == 1


@current
@pytest.mark.thorough
def test_workers_without_the_probe_are_missed_aloud_and_the_engine_is_not_blamed(tmp_path):
    with Cluster(tmp_path) as ray, Server(tmp_path, RAY_TP, variables=ray.variables, stall_seconds=2) as server:
        assert server.complete()
        diagnosis = server.diagnose()
        assert (diagnosis["status"], server.incidents()) == ("unknown", [])
        assert "stallscope install-probe" in diagnosis["blind_spots"][0]

        server.order("stuck_in_step", 1)
        server.complete_in_background(tokens=4)
        diagnosis = says(server, "stallscope install-probe")
        assert (diagnosis["status"], gist(diagnosis)) == ("degraded", [("rank_stalled", [])])

        done = stallscope("diagnose", "--json", "--pid", by_name(diagnosis)["engine0"]["pid"], "--stall-seconds", 2)
        assert gist(json.loads(done.stdout)) == [("rank_stalled", ["rank1"])]


@current
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kills", "in_process"), [(False, False), (True, False), (False, True)], ids=["job-ends", "ray-kill", "in-process"]
)
def test_an_llm_in_an_actor_that_ray_ends_has_not_crashed(tmp_path, probe, kills, in_process):
    options = {"models": str(environments.models()), "results": str(tmp_path), "llm": SMALL_LLM, "kills": kills}
    own = {**SPAWN, "STALLSCOPE_DIR": tmp_path / "journals", "VLLM_ENABLE_V1_MULTIPROCESSING": int(not in_process)}
    program = ["python", environments.HERE / "programs" / "in_actor.py", json.dumps(options)]
    with Cluster(tmp_path, probe, more=own) as ray, Sidecar(tmp_path) as sidecar:
        with Job(program, tmp_path / "job.log", {**environments.variables(CURRENT), **ray.variables}) as job:
            sidecar.until(lambda: (tmp_path / "result0.json").exists() or job.process.poll() is not None, START_SECONDS)
            sidecar.diagnosis_when(lambda each: each["status"] == "healthy" and ranks(each)[0]["steps"]["real"])
            (tmp_path / "finish").touch()
            assert job.wait() == 0

        diagnosis = sidecar.diagnosis_when(lambda each: each["deployments"][0]["phase"] == "stopped")
        assert (diagnosis["status"], gist(diagnosis), sidecar.incidents()) == ("healthy", [], [])


@on("0.32.0+cpu")
@pytest.mark.thorough
def test_steps_on_the_thread_of_a_compiled_graph(tmp_path, release, probe):
    with (
        Cluster(tmp_path, probe, release) as ray,
        Server(tmp_path, RAY_GRAPH, release=release, variables={**ray.variables, **RAY_GRAPH_VARIABLES}) as server,
    ):
        traffic(server)
        diagnosis = assert_in_step(server, "tp")
        assert "ray_channels" in str(diagnosis["blind_spot_details"])
        assert_a_stuck_rank_is_named(server, f"pid{by_name(diagnosis)['rank1']['pid']}")  # these actors log no rank

        server.order("skip_all_reduce", 1, after=7)
        server.complete_in_background(tokens=50)
        assert gist(server.status_becomes("hung"))[0] == ("collective_mismatch", ["rank1"])


@current
@pytest.mark.thorough
def test_the_worker_wrapper_becomes_an_actor_as_in_the_ray_executor_of_earlier_releases(tmp_path, on_ray):
    with Program(tmp_path, "wrapper_as_actor.py", {}, variables=on_ray) as job:
        assert job.result() == {"is_hooked": True, "is_ready": True}
