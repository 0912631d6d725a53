"""`top`, `doctor`, and a flood of requests, on a real hang."""

import contextlib
import os
import pty
import signal
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from stallscope.model.evidence import Evidence
from tests.support import miniature
from tests.support.processes import STALLSCOPE, Sidecar, free_port, stallscope, until
from tests.support.sidecars import SteppedSidecar

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        journals = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        sidecar = stack.enter_context(Sidecar(tmp_path_factory.mktemp("hung"), dir=journals, token="secret"))
        miniature.start(stack, sidecar, "[red]name\x1b[2J")
        sidecar.status_becomes("hung", 90)
        yield sidecar


def test_top_prints_once_into_a_pipe(hung):
    for source in ([], ["--url", hung.url]):
        lines = stallscope("top", *source, env=hung.env).stdout.splitlines()

        assert lines[0] == "[red]name\\x1b[2J: hung"
        assert [line.split()[0] for line in lines if "waits in" in line] == ["rank0", "rank1"]


def test_top_redraws_in_a_terminal_until_ctrl_c(hung):
    terminal, other_end = pty.openpty()
    shown = bytearray()

    def watch():
        while True:
            shown.extend(os.read(terminal, 1 << 16))

    threading.Thread(target=watch, daemon=True).start()
    # A shell's background jobs ignore SIGINT, and their children inherit that.
    command = ["env", "--default-signal=INT", "TERM=xterm", STALLSCOPE, "top"]
    top = subprocess.Popen(command, stdout=other_end, env=hung.env)
    try:
        until(lambda: shown.count(b"steps/s") > 1, 60)
        top.send_signal(signal.SIGINT)
        assert top.wait(30) == 0
    finally:
        top.kill()


def checks(sidecar, **variables):
    lines = stallscope("doctor", env={**sidecar.env, **variables}).stdout.splitlines()
    # Another vLLM may be running on this machine.
    return [line.split(maxsplit=2) for line in lines if "The vLLM with PID" not in line]


def test_doctor_passes_a_good_set_up(hung):
    results = {topic: result for result, topic, _ in checks(hung, STALLSCOPE_PEERS=f"localhost:{hung.port}")}

    assert results == {
        "tmpfs": "ok",
        "incidents": "ok",
        "probe": "ok",
        "hot-path": "ok",
        "ptrace": "ok",
        "native": "ok",
        "terminate": "ok",
        "NVML": "skip",
        "peers": "ok",
    }


def test_doctor_says_what_to_change(hung):
    peers = f"localhost:{hung.port},localhost:{free_port()}"
    found = checks(hung, STALLSCOPE_DIR="/var/tmp/no-journals", STALLSCOPE_PEERS=peers, STALLSCOPE_TOKEN="wrong")

    failures = " ".join(words for result, _, words in found if result == "FAIL")
    for advice in ("Set STALLSCOPE_DIR to a tmpfs", "the same STALLSCOPE_TOKEN", "--host 0.0.0.0"):
        assert advice in failures


def test_a_process_that_is_no_vllm_is_refused(hung):
    done = stallscope("diagnose", "--pid", hung.diagnose()["processes"][0]["pid"], "--stall-seconds", 1)

    assert (done.returncode, "not part of a running vLLM" in done.stderr) == (2, True)


def test_a_flood_of_requests_for_stacks_reads_vllm_once(a_job):
    sidecar = SteppedSidecar(a_job(tp=2).warm())
    sidecar.step()

    with (
        mock.patch("stallscope.watch.sidecar.gather", return_value=Evidence()) as gather,
        mock.patch("stallscope.watch.sidecar._CACHE_SECONDS", 600),
        sidecar.http as client,
        ThreadPoolExecutor(20) as pool,
    ):
        codes = set(pool.map(lambda _: client.get("/diagnose?stacks=true").status_code, range(20)))

    assert (codes, gather.call_count) == ({200}, 1)
