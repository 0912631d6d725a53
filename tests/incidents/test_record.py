"""No incident is lost or rewritten."""

import io
import json
import logging
import shutil
import time
from dataclasses import replace
from unittest import mock

import pytest

from stallscope.incidents.event_log import LineFormatter
from stallscope.incidents.store import IncidentStore
from stallscope.incidents.tracker import IncidentTracker
from stallscope.settings import Settings
from stallscope.watch.sidecar import Sidecar
from stallscope_probe.journal import layout
from tests.support.sidecars import SteppedSidecar, later, with_wrong_dtype


def stalled(job):
    job.warm().ranks[0].opens().issue(site="embedding").waits()
    return job


def end(job):
    for process in job.processes:
        process.dies()


def events(incident):
    return [(each.event, each.status or each.process) for each in incident.events]


def test_a_kill_after_a_stall_is_appended_and_the_cause_and_stacks_stay(a_job):
    job = stalled(a_job(tp=2))
    sidecar = SteppedSidecar(job)
    with later(6):
        [cause] = sidecar.step_until_stored()["findings"]
        before = sidecar.incidents.get(cause["incident"])
        job.ranks[0].dies()
        assert [f["verdict"] for f in sidecar.step_until_stored()["findings"]] == ["rank_stalled", "rank_failed"]
        end(job)
        sidecar.step_until_stored()
        sidecar.jobs.append(a_job(tp=2))
        sidecar.step()

    after = IncidentStore(sidecar.state).get(cause["incident"])
    assert (after.verdict, after.summary, after.diagnosis.findings[0].culprits) == (
        "rank_stalled",
        before.summary,
        ("rank1",),
    )
    assert after.diagnosis.stack_groups == before.diagnosis.stack_groups != ()
    assert events(after) == [
        ("incident_opened", "degraded"),
        ("process_ended", "rank0"),
        ("status_changed", "crashed"),
        ("process_ended", "rank1"),
        ("process_ended", "engine0"),
        ("process_ended", "frontend0"),
        ("restarted", "starting"),
        ("incident_closed", None),
    ]
    [listed], told = (
        sidecar.http.get("/incidents").json()["incidents"],
        sidecar.http.get(f"/incidents/{after.id}").json(),
    )
    assert listed["events"] == told["events"]
    assert [each["time"] for each in told["events"]] == [each.time for each in after.events]
    assert "process_ended  rank0" in sidecar.http.get(f"/incidents/{after.id}?format=text").text


def test_a_fault_after_a_stall_that_cleared_unseen_is_a_new_incident(a_job):
    job = stalled(a_job(tp=2))
    with later(6):
        SteppedSidecar(job).step_until_stored()
    job.ranks[1].opens().issue(site="embedding")
    with_wrong_dtype(job.warm(steps=(1,) * 5))

    sidecar = SteppedSidecar(job)
    sidecar.step()

    assert [(each.verdict, each.closed is None) for each in sidecar.incidents.summaries()] == [
        ("collective_mismatch", True),
        ("rank_stalled", False),
    ]


@pytest.mark.parametrize("ending", ["kill", "stop"])
@pytest.mark.parametrize(("hang", "verdict"), [(with_wrong_dtype, "collective_mismatch"), (stalled, "rank_stalled")])
def test_a_hang_and_a_restart_while_no_sidecar_ran_leave_one_incident(a_job, hang, verdict, ending):
    job = hang(a_job(tp=2))
    ended = time.monotonic_ns() + 20 * 10**9
    for process in job.processes:
        process.words[layout.HEARTBEAT] = ended
    if ending == "stop":
        job.frontend.marks("signal", at=ended)
    end(job)
    new = a_job(tp=2)
    for process in new.processes:
        process.journal.add_fact("identity", started=ended + new.processes.index(process) + 1)
    shutil.copytree(job.folder, job.folder.with_name("undeleted"))

    for folder in (job.folder, job.folder.with_name("undeleted")):
        sidecar = SteppedSidecar(job, new, folder=folder)
        with later(21):
            assert sidecar.step() and sidecar.step()["status"] == "healthy"

        [incident] = IncidentStore(sidecar.state).summaries()
        diagnosis = sidecar.incidents.get(incident.id).diagnosis
        assert (incident.verdict, diagnosis.findings[0].culprits, bool(incident.closed)) == (verdict, ("rank1",), True)
        assert diagnosis.stack_groups
        assert len(list(folder.iterdir())) == 4


def test_an_open_incident_is_never_evicted(a_job, tmp_path):
    sidecar = SteppedSidecar(with_wrong_dtype(a_job(tp=2)))
    incident = sidecar.incidents.get(sidecar.step()["findings"][0]["incident"])
    store = IncidentTracker(IncidentStore(sidecar.state, max_incidents=3)).store

    for number in range(5):
        store.put(replace(incident, id=f"i{number}", opened=incident.opened + 1 + number, closed=1))
    store.flush()

    assert [each.id for each in IncidentStore(sidecar.state).summaries()] == ["i4", "i3", incident.id]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_an_outage_closes_a_day_after_its_deployment_has_vanished(a_job, is_restarted):
    job = with_wrong_dtype(a_job(tp=2))
    sidecar = SteppedSidecar(job)
    sidecar.step()

    end(job)
    shutil.rmtree(job.folder)
    sidecar = SteppedSidecar(job) if is_restarted else sidecar
    sidecar.step()
    assert [incident.closed for incident in IncidentStore(sidecar.state).summaries()] == [None]
    with mock.patch("time.time", lambda now=time.time: now() + 24 * 3600):
        sidecar.step()

    [incident] = IncidentStore(sidecar.state).summaries()
    assert (incident.closed is not None, incident.events[-1].detail) == (True, "the deployment is gone")


def test_a_sidecar_leaves_the_incidents_of_another_folder_open(a_job, tmp_path):
    job, store = with_wrong_dtype(a_job(tp=2)), IncidentStore(tmp_path / "state")
    with job.locks():
        Sidecar(Settings.model_construct(dir=job.folder), IncidentTracker(store, str(job.folder))).stop()

    for folder, is_closed in (("/elsewhere", False), (str(job.folder), True)):
        IncidentTracker(store, folder).close_gone(["tiny"], lambda run: True)
        assert [each.closed is not None for each in store.summaries()] == [is_closed]


def test_an_events_line_is_nothing_but_json(a_job, monkeypatch):
    handler = logging.StreamHandler(lines := io.StringIO())
    handler.setFormatter(LineFormatter())
    monkeypatch.setattr(logging.getLogger("stallscope"), "handlers", [handler])

    SteppedSidecar(with_wrong_dtype(a_job(tp=2))).step()

    line = json.loads(lines.getvalue())
    assert (line["event"], line["level"], line["time"][:2]) == ("incident_opened", "error", "20")
