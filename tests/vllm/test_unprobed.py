"""A vLLM that was started without the probe."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from stallscope.probeless import process_trees
from tests.support.processes import Sidecar, by_name, stallscope
from tests.vllm.environments import CURRENT
from tests.vllm.servers import TP, BareServer

pytestmark = pytest.mark.release(CURRENT)


def diagnose(*arguments):
    done = (
        stallscope(*arguments, "--json", "--stall-seconds", 2)
        if "--pid" in arguments
        else stallscope(*arguments, "--json")
    )
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def dump(processes, file, *flags):
    py_spy = Path(sys.executable).with_name("py-spy")
    file.write_bytes(b"".join(subprocess.check_output([py_spy, "dump", *flags, "-p", str(p.pid)]) for p in processes))
    return file


@pytest.mark.thorough
def test_idle_busy_and_hung_by_pid_by_attaching_and_from_files(tmp_path):
    variables = {"FAULT_FOLDER": str(tmp_path), "VLLM_PLUGINS": "nogpu0,nogpu1,faults"}
    with (
        BareServer(tmp_path, TP, variables=variables) as server,
        Sidecar(tmp_path / "sidecar", flags=["--attach"], stall_seconds=2) as sidecar,
    ):
        tree = process_trees.members(psutil.Process(server.process.pid))
        name = f"tiny-{server.vllm_url.rpartition(':')[2]}"

        def attached():
            return sidecar.get(f"/diagnose?deployment={name}").json()

        status, idle = diagnose("diagnose", "--pid", server.process.pid)
        assert (status, idle["status"], idle["deployments"][0]["versions"]) == (0, "healthy", {"vllm": CURRENT})
        assert [(each["name"], each["activity"]) for each in idle["processes"]][1:] == [
            ("rank1", "is waiting for the engine's next RPC"),
            ("engine0", "is idle"),
        ]
        assert diagnose("explain", dump(tree, tmp_path / "idle.txt"))[0] == 0
        doctor = stallscope("doctor", env={**os.environ, "STALLSCOPE_DIR": "/dev/shm/no-such-journals"})
        assert (doctor.returncode, "VLLM_PLUGINS leaves out the probe" in doctor.stdout) == (1, True)

        requests = [server.complete_in_background(tokens=1000) for _ in range(24)]
        status, busy = diagnose("diagnose", "--pid", by_name(idle)["rank1"]["pid"])
        assert (status, busy["status"], by_name(busy)["rank0"]["activity"]) == (0, "healthy", "is at work")
        sidecar.until(lambda: attached()["status"] == "healthy")
        assert sidecar.incidents() == []

        server.order("skip_gather", 1)
        requests.append(server.complete_in_background())
        server.struck()
        status, hung = diagnose("diagnose", "--pid", by_name(idle)["engine0"]["pid"])
        found = [hung["findings"][0], sidecar.until(lambda: attached()["findings"], 60)[0]]
        dumps = [dump(tree, tmp_path / f"hung{number}.txt", *flags) for number, flags in enumerate(([], ["--native"]))]
        found.append(diagnose("explain", tmp_path / "log", *dumps)[1]["findings"][0])
        assert status == 1
        assert [(each["verdict"], each["confidence"], each["culprits"]) for each in found] == [
            ("deadlock", "suspected", ["rank1"])
        ] * 3
        assert [each["deployment"] for each in sidecar.incidents()] == [name]
