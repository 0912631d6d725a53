"""One vLLM after another, as under a supervisor."""

import subprocess
import time

import pytest

from tests.support.namespaces import NEEDS_ROOT, Namespace
from tests.support.processes import Sidecar, free_port, has_evidence, stallscope
from tests.vllm.environments import CURRENT, HERE
from tests.vllm.servers import TP, TP_ASYNC, BareServer, Server

pytestmark = [pytest.mark.release(CURRENT), pytest.mark.thorough]

HANGS = [
    ("skip_gather", 1, TP, "collective_mismatch"),
    ("skip_all_reduce", 0, TP_ASYNC, "collective_mismatch"),
    ("raise", 1, TP, "rank_failed"),
    ("skip_gather", 0, TP_ASYNC, "collective_mismatch"),
    ("skip_all_reduce", 1, TP, "collective_mismatch"),
]


@NEEDS_ROOT
def test_twenty_runs_fit_a_small_dev_shm(tmp_path):
    with Namespace(tmp_path / "namespace.log", "--mount") as node:
        node.run("mount -t tmpfs -o size=300m none /dev/shm")
        for number in range(20):
            with Server(tmp_path / str(number), TP, around=node.enter, dir="/dev/shm/stallscope") as server:
                assert server.complete()
                assert server.diagnose()["status"] == "healthy"
                server.stop()
            assert subprocess.check_output([*node.enter, "find", "/dev/shm/stallscope", "-mindepth", "1"]) == b""


def test_terminate_ends_each_hang_of_a_restart_loop_and_nothing_else(tmp_path):
    assert stallscope("install-probe", tmp_path / "probe").returncode == 0
    port = free_port()

    def start(name, flags):
        variables = {"PYTHONPATH": f"{tmp_path / 'probe'}:{HERE / 'plugins'}", "FAULT_FOLDER": str(tmp_path / name)}
        variables["STALLSCOPE_DIR"] = str(tmp_path / "journals")
        server = BareServer(tmp_path / name, flags, variables=variables, port=port)
        assert server.complete()
        assert sidecar.get("/health/vllm").json()["status"] == "healthy"
        return server

    with Sidecar(tmp_path, on_hang="terminate", kills_per_hour=len(HANGS) + 1) as sidecar:
        for number, (fault, rank, flags, _) in enumerate(HANGS):
            with start(str(number), flags) as server:
                server.order(fault, rank, after=7)
                server.complete_in_background()
                sidecar.until(lambda server=server: server.process.poll() is not None, 60)

        with start("harmless", TP_ASYNC) as server:
            server.order("wrong_dtype", 1, after=7)
            assert server.complete(tokens=20)
            sidecar.diagnosis_when(has_evidence)
            server.order("nap", 0, after=7)
            assert server.complete(tokens=20)
            assert time.time() - server.struck() > 3
            assert server.complete()
            assert sidecar.get("/health/vllm").status_code == 200

            *hangs, harmless = sorted(sidecar.stored_incidents(), key=lambda each: each["opened"])
            assert sidecar.log.count('"terminating"') == len(HANGS)

    assert (harmless["verdict"], harmless["terminated"], harmless["closed"]) == ("collective_mismatch", None, None)
    for incident, (_, rank, _, verdict) in zip(hangs, HANGS, strict=True):
        cause, events = incident["diagnosis"]["findings"][0], [each["event"] for each in incident["events"]]
        assert (cause["verdict"], cause["culprits"]) == (verdict, [f"rank{rank}"])
        assert (incident["diagnosis"]["status"], has_evidence(incident["diagnosis"])) == ("hung", True)
        assert events.index("terminating") < events.index("process_ended") < events.index("incident_closed")
