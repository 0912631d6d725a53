"""What the commands say once a sidecar has killed vLLM and has ended with it."""

import json
import time

import pytest
from typer.testing import CliRunner

from stallscope.cli.main import app
from stallscope.watch import signals
from stallscope_probe.journal import layout
from tests.support.processes import until
from tests.support.sidecars import SteppedSidecar, watch
from tests.support.stories import hung


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def killed(start):
    job = hung(start())
    sidecar = watch(SteppedSidecar(folder=job.folder, on_hang="terminate", state=job.folder.with_name("incidents")))
    until(lambda: not job.holders.living())
    [incident] = watch(sidecar).incidents.summaries()
    return job, incident


def test_diagnose_gives_the_stored_incident(killed):
    job, incident = killed

    done = run("diagnose", "--json", "--dir", job.folder, "--state-dir", job.folder.parent)

    found = json.loads(done.stdout)
    assert done.exit_code == 1
    assert found["findings"][0]["incident"] == incident.id
    assert [(d["status"], d["phase"], d["ready"]) for d in found["deployments"]] == [("hung", "stopped", False)]
    assert [e["detail"] for e in found["events"] if e["event"] == "terminating"] == ["the hang is proved"]


def test_without_the_incident_diagnose_gives_the_stall_before_the_kill(start, tmp_path):
    job = start()
    job.ranks[1].opens()
    job.ranks[0].opens().issue(site="embedding").waits()
    job.ranks[0].words[layout.WAIT_SINCE] -= 70 * 10**9
    for process in job.processes:
        process.words[layout.PROGRESS] = time.monotonic_ns() - 70 * 10**9
        process.words[layout.HEARTBEAT] = time.monotonic_ns()
    job.reader.read()
    signals.kill(list(job.reader.journals().values()))
    until(lambda: not job.holders.living())

    done = run("diagnose", "--json", "--dir", job.folder, "--state-dir", tmp_path / "empty")

    found = json.loads(done.stdout)
    assert (done.exit_code, found["status"]) == (1, "hung")
    assert [(f["verdict"], f["culprits"]) for f in found["findings"]] == [("rank_stalled", ["rank1"])]
    assert [event["event"] for event in found["events"]] == ["terminating"]


def test_explain_opens_an_id_that_history_prints(killed, tmp_path):
    job, incident = killed
    assert incident.id in run("history", "--state-dir", job.folder.parent).stdout

    found = run("explain", "--state-dir", job.folder.parent, incident.id)
    missing = run("explain", "--state-dir", tmp_path / "empty", incident.id)

    assert (found.exit_code, missing.exit_code) == (1, 2)
    assert f"Incident: {incident.id}" in found.stdout
    assert "--state-dir" in missing.stderr
