"""NVML and NCCL RAS: present, absent and hanging."""

import threading
from pathlib import Path

import pytest
import torch

from tests.processes import by_name, has_evidence

pytestmark = pytest.mark.slow


HANG = ["graph+gather", ["gather", "graph+gather"]]
RAS_REPLY = (Path(__file__).parents[1] / "samples" / "nccl-ras-status.txt").read_bytes()


def address(listener):
    return "{}:{}".format(*listener.getsockname())


def test_both_are_evidence_and_nvml_is_metrics_too(run, ras):
    def answer():
        with ras.accept()[0] as connection:
            connection.sendall(RAS_REPLY if connection.recv(100) == b"VERBOSE STATUS\n" else b"ERROR")

    threading.Thread(target=answer, daemon=True).start()
    sidecar = run("StandIn", HANG, NCCL_RAS_ADDR=address(ras))

    diagnosis = sidecar.diagnosis_when(has_evidence)
    assert diagnosis["deployments"][0]["nccl_ras"] == RAS_REPLY.decode()
    assert by_name(diagnosis)["rank0"]["gpu"]["uncorrected_ecc_errors"] is None
    told = "rank1: GPU-stand-in-1, 100% busy, memory 0% active, 121 W, throttled by hardware_thermal, "
    assert told + "2 uncorrected ECC errors, 4 NVLink errors, Xid 74" in sidecar.get("/diagnose?format=text").text
    sidecar.until(lambda: sidecar.metric("gpu_power_watts") == [120, 121])
    assert sidecar.metric("gpu_xid_errors_total", process="rank1", xid="74") == [1]
    assert sidecar.metric("source_up", source="nvml") == [1]


def test_when_both_hang_the_finding_and_the_stacks_still_come(run, ras):
    sidecar = run("StandIn", HANG, NCCL_RAS_ADDR=address(ras), NVML_STAND_IN="hang")

    assert not has_evidence(sidecar.diagnosis_when(lambda diagnosis: diagnosis["findings"]))
    spots = " ".join(sidecar.diagnosis_when(has_evidence)["blind_spots"])
    assert "NCCL RAS did not answer" in spots
    assert "NVML hangs" in spots
    sidecar.until(lambda: sidecar.metric("source_up", source="nvml") == [0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_the_real_nvml_finds_each_ranks_gpu(run):
    for process in run("Cuda", HANG).diagnosis_when(has_evidence)["processes"]:
        assert process["gpu"]["power_watts"] > 10
