"""A whole vLLM server on the stand-in GPU: its engine, scheduler and runner, CudaCommunicator, PyNccl and our marks."""

import tempfile
import time

import pytest

from tests.gpu import libraries
from tests.support.processes import ROOT, ranks
from tests.vllm import environments
from tests.vllm.checks import assert_in_step, traffic, verdict_of
from tests.vllm.environments import CURRENT
from tests.vllm.servers import DEV_MODE, TP_ASYNC, Server

pytestmark = [pytest.mark.release(CURRENT), pytest.mark.thorough]

FLAGS = [*TP_ASYNC, "--worker-cls", "on_stand_in.Worker", "--disable-custom-all-reduce"]
LONG_PROMPT = " ".join(f"w{3 + number % 200}" for number in range(600))


@pytest.fixture
def server(tmp_path):
    variables = {**DEV_MODE, **libraries.build(tmp_path), "PYTHONPATH": f"{environments.HERE / 'plugins'}:{ROOT}"}
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as journals,  # device marks need a tmpfs
        Server(tmp_path, FLAGS, variables=variables, faults=True, dir=journals) as server,
    ):
        yield server


def test_it_serves_stays_ready_through_a_long_pass_and_hangs(server):
    traffic(server)
    for rank in ranks(assert_in_step(server, "tp")):
        assert rank["device_marks"]["finished"] == rank["device_marks"]["issued"] > 10

    server.rpc("order_kernel", 12, "works", 0).answer()
    request, began = server.complete_in_background(LONG_PROMPT, tokens=4), time.monotonic()
    while time.monotonic() - began < 13:
        assert server.get("/ready").status_code == 200
        time.sleep(0.2)
    assert request.text()
    assert_in_step(server, "tp")

    server.rpc("order_kernel", 11, "works", 3).answer()
    request = server.complete_in_background(tokens=8)
    assert verdict_of(server.first_finding()) == ("device_stalled", "suspected", ["rank0", "rank1"])
    assert server.get("/ready").status_code == 503
    assert request.text()
    server.status_becomes("healthy")

    server.order("skip_all_reduce", 1, after=7)
    server.complete_in_background(tokens=50)
    finding = server.status_becomes("hung")["findings"][0]
    assert verdict_of(finding) == ("collective_mismatch", "proved", ["rank1"])
    assert "over pynccl" in finding["summary"]
