"""The patch eagle-dp-dummy-run on a MoE drafter under CUDA graphs, judged by the stand-in GPU's kernel logs."""

import contextlib
import os
from pathlib import Path

import pytest

from stallscope.cli import probe_folder
from tests.support.processes import Job
from tests.vllm import environments, sources

PROGRAM = Path(__file__).with_name("ranks") / "moe_drafter.py"
STEPS, FEWEST_KERNELS_OF_A_PASS = 6, 3


@pytest.mark.thorough
@pytest.mark.release("0.11.0")
def test_both_ranks_launch_the_same_kernels_whatever_their_batches(tmp_path, libraries):
    """vLLM 0.11.2's Python code runs in the environment of 0.11.0. Its drafter is the same file as 0.11.1's."""
    env = environments.variables("0.11.0") | libraries | {"STALLSCOPE_PROBE": "off"}
    probe_folder.write(tmp_path / "probe")
    paths = (sources.Source("0.11.2").folder, tmp_path / "probe", env["PYTHONPATH"])
    env["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    with contextlib.ExitStack() as stack:
        command = ["python", PROGRAM, tmp_path, environments.models()]
        ranks = [stack.enter_context(Job(command, tmp_path / f"log-{rank}", env | {"RANK": rank})) for rank in "01"]
        for rank in ranks:
            assert rank.process.wait(240) == 0, rank.log[-4000:]

    def logs(case):
        return [(tmp_path / case / f"kernels-{rank}").read_text().splitlines() for rank in "01"]

    for tokens in (1, 3):
        first, second = logs(f"patched-{tokens}")
        assert first == second
        assert len(first) >= STEPS * tokens * FEWEST_KERNELS_OF_A_PASS
        first, second = logs(f"with-graphs-{tokens}")
        assert first[0] != second[0], "repeating the dummy run is not enough by itself"
