"""Scripts that hold their engines, as trainers and sweeps over checkpoints do."""

import pytest

from tests.support.processes import ranks
from tests.vllm.checks import assert_is_watched, gist
from tests.vllm.environments import CURRENT
from tests.vllm.servers import Script

pytestmark = [pytest.mark.release(CURRENT), pytest.mark.thorough]

IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


@pytest.mark.parametrize("variables", [{}, IN_PROCESS], ids=["own-process", "in-process"])
def test_a_second_llm_is_watched_like_the_first(tmp_path, variables):
    steps = ["load", "generate", "drop", "load", "generate", "await last", "generate"]
    with Script(tmp_path, steps, variables=variables) as job:
        diagnosis = assert_is_watched(job)

    assert len(diagnosis["deployments"]) == 1
    assert [(each["name"], each["alive"]) for each in ranks(diagnosis)] == [("rank0", True), ("rank1", True)]
    assert any("frontend" in each["roles"] for each in diagnosis["processes"])


def test_an_llm_is_still_watched_after_another_was_dropped(tmp_path):
    steps = ["load", "load", "generate", "drop", "sleep 2", "generate", "await last", "generate"]
    with Script(tmp_path, steps) as job:
        assert_is_watched(job)


def test_a_second_llm_whose_only_worker_is_the_script_itself(tmp_path):
    steps = ["load", "generate", "drop", "load", "generate", "await rpc", "rpc 600"]
    with Script(tmp_path, steps, {"tensor_parallel_size": 1}, variables=IN_PROCESS, stall_seconds=2) as job:
        job.reaches("rpc")
        job.status_becomes("healthy")
        assert job.incidents() == []
        job.passes("rpc")

        assert gist(job.status_becomes("degraded")) == [("rank_stalled", ["rank0"])]
        assert "no longer recording" not in job.log


def test_a_sweep_that_ends_leaves_no_incident(tmp_path):
    with Script(tmp_path, ["load", "generate", "drop", "load", "generate"]) as job:
        job.result()
        assert job.finish() == 0
        assert job.stored_incidents() == []


def test_engines_that_their_script_leaves_alone(tmp_path):
    steps = ["load", "leave_a_request", "evaluate 7", "train 7", "generate", "await rpc", "rpc 600"]
    launched = {"distributed_executor_backend": "external_launcher", "seed": 0}
    with Script(tmp_path, steps, launched, ranks=2, variables=IN_PROCESS, stall_seconds=3, hang_seconds=4) as job:
        job.reaches("rpc")
        assert (job.diagnose()["status"], job.incidents()) == ("healthy", [])

        job.passes("rpc")
        diagnosis = job.status_becomes("hung")

    assert gist(diagnosis) == [("rank_stalled", ["rank0", "rank1"])]
    assert diagnosis["deployments"][0]["phase"] == "rpc:nap"
