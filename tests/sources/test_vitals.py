import signal
import sys
import time

import pytest

from stallscope.model.snapshot import Frame, Identity, Process
from stallscope.sources.vitals import VitalsSampler
from tests.processes import Job, until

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
