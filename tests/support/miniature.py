"""The demo's engine, for tests that need a real hang on real gloo and not vLLM's 15 s to start."""

import re
import subprocess
import sys

from tests.support.processes import Job

FOR_EVER = 10**6


def start_rank(stack, sidecar, rank, scenario="skipped-all-reduce", healthy_steps=0, store=None, under=(), **variables):
    name = re.sub(r"\W", "-", variables.get("STALLSCOPE_DEPLOYMENT", scenario))  # it becomes part of a file:// URL
    command = [sys.executable, "-m", "stallscope.demo.rank", scenario, rank, store or sidecar.folder / f"{name}.store"]
    env = {**sidecar.env, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **variables}
    job = Job([*under, *command, healthy_steps], sidecar.folder / f"{name}.{rank}.log", env, stdin=subprocess.PIPE)
    return stack.enter_context(job)


def start(stack, sidecar, name, scenario="skipped-all-reduce", healthy_steps=0):
    return [start_rank(stack, sidecar, rank, scenario, healthy_steps, STALLSCOPE_DEPLOYMENT=name) for rank in (0, 1)]


JOINS = """
import sys, time
from types import SimpleNamespace
from stallscope_probe.hooks.vllm import roles
roles.adopt_front_end(SimpleNamespace())
roles.adopt_worker(type("Worker", (), {"compile_or_warm_up_model": id, "execute_model": id})())
print("joined", flush=True)
"""
