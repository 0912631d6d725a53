"""`vllm snapshot create` starts this program and dumps it with CRIU, which needs each open file for a restore."""

import psutil
import pytest

from stallscope.cli import probe_folder
from tests.support.processes import Job, until
from tests.vllm import environments
from tests.vllm.environments import CURRENT
from tests.vllm.servers import START_SECONDS, TP

pytestmark = pytest.mark.release(CURRENT)


@pytest.mark.thorough
def test_no_process_of_a_snapshot_holds_a_file_of_ours(tmp_path):
    probe_folder.write(tmp_path / "probe")
    env = {**environments.variables(CURRENT), "STALLSCOPE_DIR": str(tmp_path / "journals")}
    env["PYTHONPATH"] += f":{tmp_path / 'probe'}"
    env["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # as vLLM sets it
    files = ["--ready-file", tmp_path / "ready", "--release-file", tmp_path / "release"]
    command = ["python", "-m", "vllm.snapshot.server", *files, "--", environments.models() / "llama", *TP]

    with Job(command, tmp_path / "log", env) as job:
        until(lambda: (tmp_path / "ready").exists() or job.process.poll() is not None, START_SECONDS)

        assert job.process.poll() is None, job.log[-5000:]
        tree = [root := psutil.Process(job.process.pid), *root.children(recursive=True)]
        held = {each.path for process in tree for each in (*process.open_files(), *process.memory_maps())}
    assert len(tree) >= 4
    assert [path for path in held if path.startswith((str(tmp_path / "probe"), str(tmp_path / "journals")))] == []
    assert job.log.count("the probe stays off in a vLLM snapshot") == 1
