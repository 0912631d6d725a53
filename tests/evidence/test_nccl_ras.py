"""Any NCCL process on the host may get our question."""

import json
import os

import pytest

from stallscope.evidence import nccl_ras
from stallscope.evidence.errors import SourceFailed
from tests.evidence.ras import FROZEN, OLD, TEXT, RasServer, report_of

OURS, STRANGERS = report_of(os.getpid(), 2), report_of(3, 4).replace("21", "77")


def status(monkeypatch, *processes, seconds=2):
    with RasServer(*processes) as server:
        monkeypatch.setenv("NCCL_RAS_ADDR", server.address)
        return nccl_ras.status([os.getpid()], seconds)


@pytest.mark.parametrize("before", [[], [STRANGERS] * 5, [FROZEN], [STRANGERS, FROZEN, FROZEN]])
def test_it_asks_until_our_own_job_answers(monkeypatch, before):
    assert "2 of 2 ranks answer, and count 21 AllReduce" in status(monkeypatch, *before, OURS)


def test_another_jobs_answer_is_never_taken(monkeypatch):
    with pytest.raises(SourceFailed, match="only for other jobs"):
        status(monkeypatch, STRANGERS)


def test_silence_ends_at_the_deadline(monkeypatch):
    with pytest.raises(SourceFailed, match=r"did not answer within 0\.3 s"):
        status(monkeypatch, FROZEN, seconds=0.3)


def test_an_nccl_without_json_gives_its_text(monkeypatch):
    assert status(monkeypatch, OLD) == TEXT


def test_missing_ranks_errors_and_odd_counts_are_named(monkeypatch):
    report = json.loads(OURS.removeprefix("OK"))
    first, second = report["communicators"]
    first["missing_ranks"] = [{**first["ranks"].pop(), "status": {"unresponsive": True, "considered_dead": False}}]
    second["ranks"][1]["collective_counts"]["AllGather"], second["ranks"][1]["status"]["async_error"] = 1, 6

    assert status(monkeypatch, f"OK\n{json.dumps(report)}").splitlines()[1:] == [
        "Communicator 0x444d6501147eef27: 1 of 2 ranks answer, and count 21 AllReduce",
        "  rank 1 (PID 2 on 127.0.0.1): missing, unresponsive",
        "Communicator 0x8ce8c3896403ed3f: 2 of 2 ranks answer, and count 1 AllReduce",
        "  rank 1 (PID 2 on 127.0.0.1): async_error 6, 1 AllGather and 1 AllReduce",
    ]
