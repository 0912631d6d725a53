"""NVML and NCCL RAS: present, absent and hanging."""

import pytest

from tests.evidence.ras import RasServer, report_of
from tests.gpu.ranks.steps import Step
from tests.support.processes import by_name, has_evidence
from tests.vllm.environments import CURRENT

pytestmark = pytest.mark.slow
ON_THE_STAND_IN = pytest.mark.release(CURRENT)

HANG = [Step("graph"), (Step("skipped"), Step("graph"))]


@ON_THE_STAND_IN
def test_both_are_evidence_and_nvml_is_metrics_too(watched, pairs):
    with RasServer(report_of(*(job.process.pid for job in pairs("tp").jobs))) as ras:
        sidecar = watched("stand-in", HANG, NCCL_RAS_ADDR=ras.address)

        diagnosis = sidecar.diagnosis_when(has_evidence)
    assert "2 of 2 ranks answer, and count 21 AllReduce" in diagnosis["deployments"][0]["nccl_ras"]
    assert by_name(diagnosis)["rank0"]["gpu"]["uncorrected_ecc_errors"] is None
    told = "rank1: GPU-stand-in-1, 100% busy, memory 0% active, 121 W, throttled by hardware_thermal, "
    assert told + "2 uncorrected ECC errors, 4 NVLink errors, Xid 74" in sidecar.get("/diagnose?format=text").text
    sidecar.until(lambda: sidecar.metric("gpu_power_watts") == [120, 121])
    assert sidecar.metric("gpu_xid_errors_total", process="rank1", xid="74") == [1]
    assert sidecar.metric("source_up", source="nvml") == [1]


@ON_THE_STAND_IN
def test_when_both_hang_the_finding_and_the_stacks_still_come_and_ras_is_waited_for(watched, pairs):
    with RasServer(report_of(*(job.process.pid for job in pairs("tp").jobs))) as ras:
        ras.answers.clear()
        sidecar = watched("stand-in", HANG, NCCL_RAS_ADDR=ras.address, NVML_STAND_IN="hang")

        assert not has_evidence(sidecar.diagnosis_when(lambda diagnosis: diagnosis["findings"]))
        spots = " ".join(sidecar.diagnosis_when(has_evidence)["blind_spots"])
        assert "NCCL RAS did not answer" in spots
        assert "NVML has not returned" in spots

        ras.answers.set()
        diagnosis = sidecar.diagnosis_when(lambda diagnosis: diagnosis["deployments"][0]["nccl_ras"])
    assert "RAS" not in " ".join(diagnosis["blind_spots"])
    sidecar.until(lambda: sidecar.stored_incidents()[0]["diagnosis"]["deployments"][0]["nccl_ras"])
    sidecar.until(lambda: sidecar.metric("source_up", source="nvml") == [0])


def test_nvml_finds_each_ranks_gpu(watched, device):
    for process in watched(device, HANG).diagnosis_when(has_evidence)["processes"]:
        assert process["gpu"]["power_watts"] > 10
