"""What the probe costs vLLM."""

import contextlib
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from stallscope_probe.journal.writer import Journal
from stallscope_probe.recording.lanes import Group
from tests.benchmarks.rows import Row
from tests.gpu import libraries
from tests.support.processes import ranks
from tests.vllm.plugins import switching
from tests.vllm.servers import SPAWN, TP, Server

STARTS, TURNS = 3, 100
TOKENS, ROUNDS = 10, 1600
PROBE, FLIGHT_RECORDER, IN_PYTHON, NEITHER = ("on", 0), ("off", 2000), ("python", 0), ("off", 0)


@contextlib.contextmanager
def _program(name, argument, flight_recorder=0, **variables):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as journals:
        env = {**os.environ, "STALLSCOPE_DIR": journals, "GLOO_SOCKET_IFNAME": "lo", **variables}
        env["TORCH_FR_BUFFER_SIZE"] = str(flight_recorder)
        command = [sys.executable, Path(__file__).with_name(name), argument]
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
            yield program


def _block(program, action):
    print(action, file=program.stdin, flush=True)
    return float(next(line for line in program.stdout if line.startswith("took")).split()[1])


def _added(*wanted):
    """Microseconds for each (set-up, action). The machine's speed drifts, so processes take turns of a few ms."""
    added = {each: [] for each in wanted}
    for _ in range(STARTS):
        with contextlib.ExitStack() as stack:
            kinds = {NEITHER, *(kind for kind, _ in wanted)}
            programs = {kind: stack.enter_context(_program("probe_cost.py", *kind)) for kind in kinds}
            for kind, action in wanted * TURNS:
                added[kind, action].append(_block(programs[kind], action) - _block(programs[NEITHER], action))
    return [statistics.median(each) for each in added.values()]


def collective(folder):
    titles = {
        "communicator": "a GPU communicator's all-reduce, with a torch operation in place of its kernel",
        "communicator+gloo": "the same with a gloo all-reduce beneath it",
        "c10d": "a gloo all-reduce through c10d, with its wait",
    }
    peer, *figures = _added(
        (FLIGHT_RECORDER, "c10d"), *((kind, each) for each in titles for kind in (PROBE, IN_PYTHON))
    )
    yield Row("time that the Flight Recorder adds to a gloo all-reduce", f"{peer:.2f} µs")
    for (action, title), added, in_python in zip(titles.items(), figures[::2], figures[1::2], strict=True):
        target = peer / (4 if action == "communicator" else 2)
        measured = f"{added:.2f} µs ({in_python:.1f} in Python)"
        yield Row(f"time that the probe adds to {title}", measured, f"{target:.2f} µs", added <= target)


def _graph_step(collectives, path, driver):
    with _program("graph_step.py", str(collectives), STALLSCOPE_PROBE=path, **driver) as program:
        return [float(each) for each in program.stdout.read().split()[-2:]]


def graph(folder):
    few, many = _added((PROBE, "replay-1"), (PROBE, "replay-160"))
    yield Row(
        "host time added to a replay of 1 and of 160 collectives",
        f"{few:.1f} and {many:.1f} µs",
        "flat",
        many < 1.25 * few,
    )
    has_gpu = torch.cuda.is_available()
    driver = {} if has_gpu else libraries.build(folder)
    for count in (1, 160) if has_gpu else (160,):
        (bare, watched), (bare_too, in_python) = (_graph_step(count, path, driver) for path in ("on", "python"))
        if has_gpu:
            title, added = f"a {1000 * bare:.1f} ms graph step with {count} collectives", watched / bare - 1
            yield Row(title, f"{added:+.2%} ({in_python / bare_too - 1:+.2%} in Python)", "+0.5 %", added <= 0.005)
        else:
            title = f"host time added to a graph step with {count} collectives, on a stand-in driver"
            measured = f"{1e6 * (watched - bare):.1f} µs ({1e6 * (in_python - bare_too):.1f} in Python)"
            yield Row(title, measured, "5 µs", watched - bare <= 5e-6)
    if not has_gpu:
        yield Row("a 3.5 ms graph step with 160 collectives", "not run: no GPU", "+0.5 %")


def step(folder):
    few, many = _added((PROBE, "step-1"), (PROBE, "step-1024"))
    yield Row(
        "host time added to a step of 1 and of 1,024 requests",
        f"{few:.1f} and {many:.1f} µs",
        "within 10 %",
        abs(many / few - 1) <= 0.1,
    )
    journal = Journal(str(folder))
    Group(journal, "tp", 2, 0, required=True)
    file = os.fstat(journal._fd)
    used, most = file.st_blocks * 512 / 1e6, file.st_size / 1e6
    yield Row("journal of a TP rank", f"{used:.1f} MB, at most {most:.1f} MB", "8 MB", most <= 8)


def _seconds_for_tokens(server, *, watched):
    switching.turn(server.folder, watched)
    server.process.send_signal(signal.SIGCONT if watched else signal.SIGSTOP)
    began = time.perf_counter()
    server.complete(tokens=TOKENS)
    return time.perf_counter() - began


def tokens(folder):
    """Two starts differ by more than the probe costs. So one server runs with its hooks and without them by turns."""
    variables = {"SWITCH_FOLDER": folder, **SPAWN}
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as journals,
        Server(folder, TP, variables=variables, dir=journals) as server,
    ):
        server.complete(tokens=TOKENS)
        rounds = [
            [_seconds_for_tokens(server, watched=each) for each in (True, False, False, True)] for _ in range(ROUNDS)
        ]
        diagnosis = server.diagnosis_when(lambda d: ranks(d)[0]["steps"]["real"] >= TOKENS * (2 * ROUNDS + 1))
        assert [each["steps"]["real"] for each in ranks(diagnosis)] == [TOKENS * (2 * ROUNDS + 1)] * 2, "hooks stayed"
        assert (diagnosis["status"], server.incidents()) == ("healthy", [])
    logs = [math.log((b + c) / (a + d)) for a, b, c, d in rounds]
    ratio, margin = math.exp(statistics.mean(logs)), 2 * statistics.stdev(logs) / math.sqrt(ROUNDS)
    bare = 2 * TOKENS * ROUNDS / sum(b + c for _, b, c, _ in rounds)
    yield Row(
        "token rate under `stallscope run`, of that without",
        f"{ratio:.3f} ± {margin:.3f} of {bare:.0f} tokens/s",
        "0.99, within 0.01",
        ratio >= 0.99 and margin < 0.01,
    )
