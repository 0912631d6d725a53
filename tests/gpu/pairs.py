"""Starts the ranks of `ranks/rank.py`, gives them runs, and reads their kernel logs."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from stallscope.cli import probe_folder
from tests.gpu.ranks.steps import Step
from tests.support.processes import Job, until
from tests.vllm import environments

RANKS = Path(__file__).with_name("ranks")
_SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 256}
_MODELS = {
    "dense": {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **_SIZES},
    "moe": {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_key_value_heads": 2, **_SIZES},
}


class Call(NamedTuple):
    """One call of a communicator, as the kernel log has it."""

    group: str
    number: int
    kind: str
    kernels: tuple[str, ...]


class Run:
    def __init__(self, pair, folder):
        self._pair, self.folder = pair, folder

    def _has(self, name):
        self._pair.assert_alive()
        return all((self.folder / f"{name}-{rank}").exists() for rank in range(len(self._pair.jobs)))

    def is_ready(self):
        return self._has("ready")

    def is_done(self):
        return self._has("done")

    def calls(self, rank):
        """Those of its steps so far. An uneven gather or scatter is one call, with a kernel for each rank."""
        log = self.folder / f"kernels-{rank}"
        lines = log.read_text().partition("- serving\n")[2].split("\n")[:-1] if log.exists() else []
        counts = json.loads((self.folder / f"ready-{rank}").read_text()) if lines else {}
        calls = []
        while lines:
            group, kind, *_ = lines[0].split()
            uneven = {"broadcast": "all_gatherv", "reduce": "reduce_scatterv"}.get(kind)
            kernels, lines = lines[: 2 if uneven else 1], lines[2 if uneven else 1 :]
            if not uneven or len(kernels) == 2:
                counts[group] += 1
                calls.append(Call(group, counts[group], uneven or kind, tuple(kernels)))
        return calls

    def first_difference(self):
        """Each rank's call there, or None while the logs agree as far as both go."""
        pairs = zip(self.calls(0), self.calls(1), strict=False)
        return next((pair for pair in pairs if pair[0].kernels != pair[1].kernels), None)


class Pair(contextlib.ExitStack):
    """On a stand-in if it is given the variables of the stand-in libraries, and else on this Python's vLLM and GPU."""

    def __init__(self, folder, layout, libraries=None, release=environments.CURRENT, *, ray=False):
        super().__init__()
        self.layout, self._runs = layout, 0
        self.folder, self.has_graphs = folder, not release.startswith("0.19.")  # that has a CUDA build of torch
        (folder / "model").mkdir(parents=True)
        (folder / "model/config.json").write_text(json.dumps(_MODELS["moe" if layout in ("dp", "ep") else "dense"]))
        probe_folder.write(folder / "probe")
        if libraries:
            environments.build(release)
            python, env = (
                "python",
                {**environments.variables(release), **libraries, "NVML_STAND_IN_FOLDER": str(folder)},
            )
            env.pop("TORCHDYNAMO_DISABLE", None)
        else:
            python, env = sys.executable, {**os.environ, "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
            env |= {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0", "WORLD_SIZE": "2"}
        env |= {"STALLSCOPE_DIR": str(folder / "start-up"), "GLOO_SOCKET_IFNAME": "lo"}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(folder / "probe"), env.get("PYTHONPATH"))))
        self.jobs = []
        for rank in range(1 if layout == "single" else 2):
            # NCCL refuses two ranks on one GPU unless it takes them for two hosts.
            apart = {
                "NCCL_HOSTID": f"host{rank}",
                "NCCL_SOCKET_IFNAME": "lo",
                "NCCL_IB_DISABLE": "1",
                "RANK": str(rank),
            }
            command = [python, RANKS / "rank.py", layout, rank, folder, "stand-in" if libraries else "cuda"]
            job = Job([*command, *["ray"] * ray], folder / f"log{rank}", {**env, **apart}, stdin=subprocess.PIPE)
            self.jobs.append(self.enter_context(job))

    def assert_alive(self):
        assert all(job.process.poll() is None for job in self.jobs), "\n".join(job.log[-5000:] for job in self.jobs)

    def run(self, steps, journals, backend=""):
        """Each of `steps` is one Step for every rank, or a pair. Graphs are captured with `backend`."""
        self._runs += 1
        run = Run(self, self.folder / f"run{self._runs}")
        run.folder.mkdir()
        captures = any(each.how == "graph" for rank in (0, 1) for each in _of(steps, rank))
        for rank, job in enumerate(self.jobs):
            order = {"folder": str(run.folder), "journals": str(journals), "backend": backend, "captures": captures}
            job.process.stdin.write(json.dumps({**order, "steps": _of(steps, rank)}).encode() + b"\n")
            job.process.stdin.flush()
        until(run.is_ready, 240, lambda: self.jobs[0].log[-5000:])
        return run


def _of(steps, rank):
    return [step if isinstance(step, Step) else step[rank] for step in steps]
