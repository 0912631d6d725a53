import json
import logging
import time
from dataclasses import replace

import pytest

from stallscope.incidents.store import IncidentStore
from tests.support.sidecars import SteppedSidecar, later, with_wrong_dtype


def events(caplog):
    return [json.loads(record.message) for record in caplog.records if record.message.startswith("{")]


def test_a_fault_and_all_that_follows_is_one_incident_until_the_restart(a_job, caplog):
    caplog.set_level(logging.INFO, "stallscope")
    job = with_wrong_dtype(a_job(tp=2))
    sidecar = SteppedSidecar(job)
    [cause] = sidecar.step()["findings"]
    for process in job.processes:
        process.dies()

    diagnosis = sidecar.step()
    assert diagnosis["status"] == "crashed"
    assert [(f["verdict"], f["incident"]) for f in diagnosis["findings"]] == [
        ("collective_mismatch", cause["incident"]),
        ("rank_failed", cause["incident"]),
    ]

    sidecar.jobs.append(a_job(tp=2))
    assert sidecar.step()["status"] == "healthy"
    [incident] = sidecar.incidents.summaries()
    assert incident.closed >= incident.opened
    assert [(each["event"], each["culprits"]) for each in events(caplog)] == [
        ("incident_opened", ["rank1"]),
        ("incident_closed", ["rank1"]),
    ]
    assert len(list(job.folder.iterdir())) == 4  # the predecessor's journals are gone


def test_a_new_sidecar_takes_up_the_open_incident(a_job):
    job = with_wrong_dtype(a_job(tp=2))
    [before] = SteppedSidecar(job).step()["findings"]

    restarted = SteppedSidecar(job)

    assert restarted.step()["findings"] == [before]
    assert len(restarted.incidents.summaries()) == 1


def test_a_suspicion_that_turns_into_a_proof_stays_one_incident(a_job):
    job = a_job(tp=2).warm()
    job.ranks[0].opens().issue(site="embedding").waits()
    sidecar = SteppedSidecar(job, stall_seconds=0.01)
    time.sleep(0.02)
    [suspicion] = sidecar.step()["findings"]
    job.ranks[1].opens().gathers()

    [proof] = sidecar.step()["findings"]

    assert (suspicion["verdict"], proof["verdict"]) == ("rank_stalled", "collective_mismatch")
    assert [(each.id, each.verdict) for each in sidecar.incidents.summaries()] == [
        (suspicion["incident"], proof["verdict"])
    ]


def test_a_later_majority_narrows_the_culprits(a_job):
    job = a_job(tp=3)
    job.ranks[0].opens().issue()
    job.ranks[1].opens().gathers()
    sidecar = SteppedSidecar(job)
    assert sidecar.step()["findings"][0]["culprits"] == ["rank0", "rank1"]

    job.ranks[2].opens().issue()

    assert sidecar.step()["findings"][0]["culprits"] == ["rank1"]


@pytest.mark.parametrize(("ending", "seconds"), [("healthy", 600), ("crashed", 24 * 3600)])
def test_journals_go_ten_minutes_after_a_stop_and_a_day_after_a_crash(a_job, ending, seconds):
    job = a_job()
    if ending == "healthy":
        job.frontend.marks("signal")
    for process in job.processes:
        process.dies()
    sidecar = SteppedSidecar(job)
    sidecar.step_until_stored()

    with later(seconds - 60):
        assert (sidecar.step()["status"], len(list(job.folder.iterdir()))) == (ending, 3)
    with later(seconds + 1):
        assert (sidecar.step()["status"], list(job.folder.iterdir())) == ("unknown", [])
    assert [each.events[-1].detail for each in sidecar.incidents.summaries()] == ["the deployment is gone"] * (
        ending == "crashed"
    )


def test_an_unwritable_state_folder_loses_nothing(a_job, tmp_path, caplog):
    (tmp_path / "blocked").touch()
    sidecar = SteppedSidecar(with_wrong_dtype(a_job(tp=2)), state=tmp_path / "blocked" / "state")
    [finding] = sidecar.step()["findings"]
    sidecar.step()

    assert sidecar.http.get(f"/incidents/{finding['incident']}").json()["findings"] == [finding]
    assert caplog.text.count("set STALLSCOPE_STATE_DIR") == 1

    (tmp_path / "blocked").unlink()
    sidecar.step()
    assert IncidentStore(sidecar.state).get(finding["incident"]).verdict == "collective_mismatch"


def test_old_incidents_go_by_count_and_by_size_and_a_damaged_one_is_skipped(a_job, tmp_path):
    sidecar = SteppedSidecar(with_wrong_dtype(a_job(tp=2)))
    incident = sidecar.incidents.get(sidecar.step()["findings"][0]["incident"])

    def kept(name, **limits):
        store = IncidentStore(tmp_path / name, **limits)
        for number in range(5):
            store.put(replace(incident, id=f"i{number}", opened=number))
        store.flush()
        return [each.id for each in IncidentStore(tmp_path / name).summaries()]

    assert kept("count", max_incidents=3) == ["i4", "i3", "i2"]
    assert kept("size", max_bytes=1) == ["i4"]
    (tmp_path / "count" / "i3" / "incident.json").write_text("{")
    assert [each.id for each in IncidentStore(tmp_path / "count").summaries()] == ["i4", "i2"]
