"""What `run` says before vLLM's probe has loaded, and what `diagnose` says beside a running sidecar."""

import contextlib
import json
import sys

import pytest

from tests.support import miniature
from tests.support.processes import Sidecar, stallscope

pytestmark = pytest.mark.slow

LISTENS_WHEN_TOLD = """
import os, socket, time
while not os.path.exists("listen"):
    time.sleep(0.05)
listener = socket.create_server(("127.0.0.1", 0))
time.sleep(600)
"""


def test_a_command_without_a_journal_is_not_ready_until_it_listens(tmp_path):
    with Sidecar(tmp_path, [sys.executable, "-c", LISTENS_WHEN_TOLD]) as run:
        assert (run.get("/ready").status_code, run.get("/ready?deployment=tiny").status_code) == (503, 503)

        (tmp_path / "listen").touch()

        run.until(lambda: run.get("/ready").json() == {"ready": True, "status": "unknown"})


def test_diagnose_gives_the_running_sidecars_answer_without_its_port_or_token(tmp_path):
    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(Sidecar(tmp_path, token="secret"))
        miniature.start(stack, sidecar, "tiny")
        [finding, *_] = sidecar.status_becomes("hung", 90)["findings"]

        done = stallscope("diagnose", "--json", "--dir", tmp_path / "journals")
        _, from_journals = sidecar.from_journals()

    assert (done.returncode, json.loads(done.stdout)["findings"][0]["incident"]) == (1, finding["incident"])
    assert from_journals["findings"][0]["incident"] is None


def test_diagnose_also_reports_what_no_sidecar_watches(tmp_path):
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(Sidecar(tmp_path, [sys.executable, "-c", miniature.JOINS + "time.sleep(600)"]))
        [own] = run.diagnosis_when(lambda diagnosis: diagnosis["deployments"])["deployments"]
        miniature.start(stack, run, "neighbour")

        def diagnosis_of_the_hang():
            found = json.loads(stallscope("diagnose", "--json", "--dir", tmp_path / "journals").stdout)
            return found["status"] == "hung" and found

        found = run.until(diagnosis_of_the_hang, 90)

    assert [deployment["name"] for deployment in found["deployments"]] == ["neighbour", own["name"]]
