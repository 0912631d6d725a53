"""`stallscope selftest`, as an operator runs it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.processes import STALLSCOPE, Job, stallscope, until
from tests.vllm import environments
from tests.vllm.environments import CURRENT

pytestmark = pytest.mark.slow

NO_GPU = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
ON_A_GPU = ["start", "healthy steps", "device marks", "graph step", "stuck kernel", "skipped replay"]
ON_A_GPU += ["py-spy", "NVML", "NCCL RAS"]


def results(done):
    assert done.returncode == 0, done.stdout.replace("\\n", "\n") + done.stderr
    return {check["name"]: check["result"] for check in json.loads(done.stdout)["checks"]}


def ranks_of(job):
    return [each for each in psutil.Process(job.process.pid).children() if "stallscope.selftest.rank" in each.cmdline()]


def test_without_a_gpu_it_runs_on_gloo_and_says_what_it_could_not_try():
    found = results(stallscope("selftest", "--json", env={**NO_GPU, "STALLSCOPE_DEPLOYMENT": "a-server"}))

    assert [name for name in found if found[name] == "ok"] == ["start", "healthy steps", "skipped pass", "py-spy"]
    assert [name for name in found if found[name] == "skip"] == ["device marks", *ON_A_GPU[3:5], *ON_A_GPU[-2:]]


@pytest.mark.thorough
@pytest.mark.release(CURRENT)
def test_on_the_stand_in_it_goes_through_vllms_communicators(libraries):
    root = Path(__file__).parents[2]
    env = {**environments.variables(CURRENT), **libraries, "PYTHONPATH": str(root / "tests/gpu/site")}
    env["STAND_IN_PATH"] = os.pathsep.join(
        map(str, [root, root / "watchdog", root / "exporters", *filter(None, sys.path)])
    )
    env["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"

    done = subprocess.run(
        ["python", "-m", "stallscope", "selftest", "--json"], env=env, capture_output=True, text=True, check=False
    )

    assert results(done) == dict.fromkeys(ON_A_GPU, "ok"), done.stdout
    assert "through vLLM's communicators" in done.stdout


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_a_real_gpu():
    assert results(stallscope("selftest", "--json")) == dict.fromkeys(ON_A_GPU, "ok")


@pytest.mark.parametrize("ending", ["stopped", "a rank dies"])
@pytest.mark.thorough
def test_it_cleans_up_however_it_ends(tmp_path, ending):
    with Job([STALLSCOPE, "selftest"], tmp_path / "log", NO_GPU) as job:
        ranks = until(lambda: len(found := ranks_of(job)) == 2 and found)
        folder = Path(ranks[0].cwd())

        job.process.send_signal(signal.SIGTERM) if ending == "stopped" else ranks[1].kill()

        assert job.wait() == (143 if ending == "stopped" else 1)
        assert not folder.exists()
        assert not any(rank.is_running() for rank in ranks)
        assert ("FAIL start           rank1 exited" in job.log and "For a bug report" in job.log) == (
            ending != "stopped"
        )
