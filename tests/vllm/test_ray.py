"""vLLM starts and serves on real Ray with the probe on."""

import tempfile

import pytest

from tests.processes import ranks
from tests.vllm import offline_ray
from tests.vllm.environments import CURRENT
from tests.vllm.servers import DP, Program, Server

pytestmark = [pytest.mark.release(CURRENT), offline_ray.ON_LOOPBACK]


@pytest.fixture
def on_ray():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        yield offline_ray.variables(scratch)


@pytest.mark.thorough
def test_ray_dp_serves_and_stops_with_no_incident(tmp_path, on_ray):
    with Server(tmp_path, [*DP, "--data-parallel-backend", "ray"], "moe", variables=on_ray) as server:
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


def test_the_worker_wrapper_becomes_an_actor_as_in_the_ray_executor_of_earlier_releases(tmp_path, on_ray):
    with Program(tmp_path, "wrapper_as_actor.py", {}, variables=on_ray) as job:
        assert job.result() == {"is_hooked": True, "is_ready": True}
