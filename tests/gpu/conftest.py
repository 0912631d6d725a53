import contextlib
import json
import os
import socket
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.gpu.devices import build_stand_ins
from tests.processes import Job, Sidecar, free_port

HERE = Path(__file__).parent
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["StandIn", pytest.param("Cuda", marks=NO_GPU)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    return build_stand_ins(tmp_path_factory.mktemp("stand-ins"))


@pytest.fixture
def ras():
    """Where the sidecar will look for NCCL RAS. It accepts connections and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def run(request, tmp_path):
    """Starts a sidecar and the ranks. `sidecar.finished()` tells whether they have run their whole plan."""
    with contextlib.ExitStack() as stack:

        def start(device, plan, ranks=2, journals="/dev/shm", **variables):
            env = {**os.environ, "NCCL_RAS_ADDR": f"127.0.0.1:{free_port()}", "GLOO_SOCKET_IFNAME": "lo", **variables}
            if device == "StandIn":
                env["LD_LIBRARY_PATH"] = str(request.getfixturevalue("stand_ins"))
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=journals))
            sidecar = stack.enter_context(Sidecar(tmp_path, env=env, dir=folder, stall_seconds=1.5))
            jobs = []
            for rank in range(ranks):
                # NCCL refuses two ranks on one GPU unless it takes them for two hosts.
                apart = {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
                command = [sys.executable, HERE / "rank.py", device, rank, ranks, tmp_path / "store", json.dumps(plan)]
                jobs.append(stack.enter_context(Job(command, tmp_path / f"log{rank}", {**sidecar.env, **apart})))

            def finished():
                assert all(job.process.poll() is None for job in jobs), [job.log for job in jobs]
                return all("done" in job.log for job in jobs)

            sidecar.finished = finished
            sidecar.until(lambda: finished() or sum(sidecar.metric("steps_total")), 120)
            return sidecar

        yield start
