import contextlib
import signal
import subprocess
import sys
import time

import psutil
import pytest

from stallscope.evidence import py_spy
from stallscope.model.snapshot import Frame, Identity, Process
from stallscope.probeless import sampling
from stallscope.sources.vitals import VitalsSampler
from tests.support.processes import Job, until

SPIN = "while True: pass"


def shows_work(sampler, pid):
    process = Process("rank0", Identity("key"), pid=pid)
    began = sampler.sample([process], ())["key"].last_work
    time.sleep(0.5)
    return sampler.sample([process], ())["key"].last_work > began


@pytest.mark.parametrize(
    ("program", "is_work"),
    [
        (SPIN, False),
        ("while True: open('/dev/zero', 'rb').read(1 << 20)", True),
        (f"subprocess.run([sys.executable, '-c', '{SPIN}'])", True),
    ],
    ids=["spinning", "reading", "busy-child"],
)
def test_signs_of_work(tmp_path, program, is_work):
    with Job([sys.executable, "-uc", f"import subprocess, sys\nprint('up')\n{program}"], tmp_path / "log") as job:
        until(lambda: job.log)

        assert shows_work(VitalsSampler(lambda _: None), job.process.pid) is is_work


@pytest.mark.parametrize(("functions", "is_work"), [("aa", False), ("ab", True)])
def test_a_stack_not_seen_before_is_a_sign_of_work(functions, is_work):
    stacks = iter((0.0, (Frame(function, "compiler.py", line),)) for line, function in enumerate(functions))

    assert shows_work(VitalsSampler(lambda _: next(stacks)), None) is is_work


def test_a_stopped_process_is_seen_as_such(tmp_path):
    with Job(["sleep", "60"], tmp_path / "log") as job:
        job.process.send_signal(signal.SIGSTOP)
        process, sampler = Process("rank0", Identity("key"), pid=job.process.pid), VitalsSampler(lambda _: None)

        assert until(lambda: process._replace(vitals=sampler.sample([process], ())["key"]).is_stopped)


@contextlib.contextmanager
def traced(tmp_path, tracer):
    """A sleeping process, which a tracer of that name holds, and lets run for a moment at each line of its input."""
    program = f"""
import ctypes, os, subprocess, sys
libc, child = ctypes.CDLL(None), subprocess.Popen(["sleep", "600"]).pid
libc.prctl(15, b"{tracer}")
while True:
    assert libc.ptrace(16, child, 0, 0) == 0
    os.waitpid(child, 0)
    print(child)
    input()
    libc.ptrace(17, child, 0, 0)
"""
    with Job([sys.executable, "-uc", program], tmp_path / "log", stdin=subprocess.PIPE) as job:

        def let_run():
            before = job.log
            job.process.stdin.write(b"\n")
            job.process.stdin.flush()
            until(lambda: len(job.log.split()) > len(before.split()))

        yield Process("rank0", Identity("key"), pid=int(until(lambda: job.log))), let_run


@pytest.mark.parametrize(
    ("tracer", "lets_run", "state"),
    [("gdb", False, "tracing-stop"), ("strace", True, "paused"), ("py-spy", False, "paused")],
)
def test_only_a_tracer_that_keeps_hold_has_stopped_a_process(tmp_path, tracer, lets_run, state):
    with traced(tmp_path, tracer) as (process, let_run):
        sampler = VitalsSampler(lambda _: None)
        first = sampler.sample([process], ())["key"]
        if lets_run:
            let_run()
        second = sampler.sample([process], ())["key"]

    assert (first.state, first.is_stopped) == ("paused", False)
    assert (second.state, second.is_stopped) == (state, tracer == "gdb")


@pytest.mark.parametrize(("at_first", "state"), [(True, "stopped"), (False, "paused")])
def test_without_the_probe_a_stop_counts_only_if_it_spans_the_samples(tmp_path, monkeypatch, at_first, state):
    with Job([sys.executable, "-uc", "import time; print('up'); time.sleep(600)"], tmp_path / "log") as job:
        until(lambda: job.log)
        process, samples = psutil.Process(job.process.pid), py_spy.samples

        def stop():
            process.suspend()
            until(lambda: process.status() == psutil.STATUS_STOPPED)

        if at_first:
            stop()
        monkeypatch.setattr(py_spy, "samples", lambda *arguments: (samples(*arguments), stop())[0])
        [record] = sampling.observe(process, 1, 10).records.values()

    assert record.vitals.state == state


def stack_of(*places):
    return tuple(Frame(function, f"/site-packages/{file}", 1) for file, function in map(str.split, places))


INDUCTOR = ("torch/_inductor/scheduler.py fuse_nodes", "torch/_dynamo/convert_frame.py _compile")
BUSY_CHILD = f"subprocess.run([sys.executable, '-c', '{SPIN}'])"


@pytest.mark.parametrize(
    ("program", "places", "state"),
    [
        (SPIN, INDUCTOR, "compiling"),
        ("time.sleep(60)", INDUCTOR, "in-compiler"),
        (SPIN, ("filelock/_api.py acquire", "flashinfer/jit/core.py build_and_load"), "in-compiler"),
        (SPIN, ("torch/cuda/__init__.py synchronize", "triton/runtime/autotuner.py _bench"), "in-compiler"),
        (SPIN, ("inductor/c7.py call", "torch/_inductor/codecache.py __call__"), "running"),
        (BUSY_CHILD, ("subprocess.py wait",), "compiling"),
        (BUSY_CHILD, ("vllm/llama.py forward",), "sleeping"),
        ("os.symlink('/bin/sh', 'ptxas'); os.system('./ptxas -c \"while :; do :; done\"')", (), "compiling"),
        ("time.sleep(60)", ("vllm/distributed/utils.py create", "extension.py meet"), "meeting"),
        ("time.sleep(60)", ("vllm/llama.py load", "vllm/distributed/weight_transfer/nccl.py receive"), "sleeping"),
    ],
)
@pytest.mark.slow
def test_what_a_quiet_process_is_occupied_with(tmp_path, program, places, state):
    source = f"import os, subprocess, sys, time\nprint('up')\n{program}"
    with Job([sys.executable, "-uc", source], tmp_path / "log") as job:
        until(lambda: job.log)
        process = Process("rank0", Identity("key"), pid=job.process.pid)
        sampler = VitalsSampler(lambda _: (0.0, stack_of(*places)))
        sampler.sample([process], ())
        time.sleep(0.3)

        assert sampler.sample([process], ())["key"].state == state
