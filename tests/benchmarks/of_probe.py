"""What the probe costs vLLM."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from stallscope_probe.journal.writer import Journal
from tests.benchmarks.rows import Row
from tests.vllm.servers import TP, BareServer, Server

REPEATS = 3


def _measure(program, *arguments, flight_recorder=0):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as journals:
        env = {**os.environ, "STALLSCOPE_DIR": journals, "GLOO_SOCKET_IFNAME": "lo"}
        env["TORCH_FR_BUFFER_SIZE"] = str(flight_recorder)
        command = [sys.executable, Path(__file__).with_name(program), *arguments]
        return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])


def _added(measure, probed="on", flight_recorder=0):
    """The best of a few processes with it, less the best of a few without."""
    pairs = [
        (
            _measure("probe_cost.py", measure, probed, flight_recorder=flight_recorder),
            _measure("probe_cost.py", measure, "off"),
        )
        for _ in range(REPEATS)
    ]
    return min(each[0] for each in pairs) - min(each[1] for each in pairs)


def collective(folder):
    peer = _added("c10d", "off", flight_recorder=2000)
    yield Row("time that the Flight Recorder adds to a gloo all-reduce", f"{peer:.1f} µs")
    for measure, title in (
        ("communicator", "a GPU communicator's all-reduce (nothing beneath it)"),
        ("communicator+gloo", "the same with a gloo all-reduce beneath it"),
        ("c10d", "a gloo all-reduce through c10d, with its wait"),
    ):
        added = _added(measure)
        yield Row(f"time that the probe adds to {title}", f"{added:.1f} µs", f"{peer / 2:.1f} µs", added <= peer / 2)


def graph(folder):
    few, many = _added("replay-1"), _added("replay-160")
    yield Row(
        "host time added to a replay of 1 and of 160 collectives",
        f"{few:.1f} and {many:.1f} µs",
        "flat",
        many < 1.25 * few,
    )
    if not torch.cuda.is_available():
        yield Row("a 3.5 ms graph step with 160 collectives", "not run: no GPU", "+0.5 %")
        return
    for count in (1, 160):
        added = _measure("graph_step.py", str(count))
        yield Row(f"a 3.5 ms graph step with {count} collectives", f"{added:+.2%}", "+0.5 %", added <= 0.005)


def step(folder):
    few, many = _added("step-1"), _added("step-1024")
    yield Row(
        "host time added to a step of 1 and of 1,024 requests",
        f"{few:.1f} and {many:.1f} µs",
        "within 10 %",
        abs(many / few - 1) <= 0.1,
    )
    size = os.fstat(Journal(str(folder))._fd).st_size / 1e6
    yield Row("journal", f"{size:.1f} MB, fixed", "8 MB", size <= 8)


def _rate(server):
    began = time.perf_counter()
    server.complete(tokens=200)
    return 200 / (time.perf_counter() - began)


def tokens(folder):
    """Starts differ more than the probe costs, so several of each take turns."""
    rates = {BareServer: [], Server: []}
    for number, kind in enumerate([BareServer, Server, Server, BareServer] * 2):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as journals:
            settings = {"dir": journals} if kind is Server else {}
            with kind(folder / str(number), TP, **settings) as server:
                rates[kind].append(statistics.median([_rate(server) for _ in range(9)][1:]))
    bare, watched = (statistics.median(each) for each in rates.values())
    spread = "; ".join(f"{min(each):.0f} to {max(each):.0f}" for each in rates.values())
    yield Row(
        "token rate under `stallscope run`, of that without",
        f"{watched / bare:.3f} (without; with: {spread})",
        "0.97",
        watched / bare >= 0.97,
    )
