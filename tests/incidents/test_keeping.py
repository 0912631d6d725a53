"""Which incidents the store keeps, and who may read them."""

import os
from dataclasses import replace

import pytest

from stallscope.incidents.store import IncidentStore
from stallscope.model.diagnosis import Event
from stallscope.model.finding import Confidence, Status
from tests.support.sidecars import SteppedSidecar, with_wrong_dtype


@pytest.fixture
def closed(a_job):
    sidecar = SteppedSidecar(with_wrong_dtype(a_job(tp=2)))
    sidecar.step()
    model = sidecar.incidents.get(sidecar.incidents.summaries()[0].id)

    def closed(name, at, status=Status.DEGRADED, confidence=Confidence.SUSPECTED):
        diagnosis = replace(model.diagnosis, findings=(replace(model.diagnosis.findings[0], confidence=confidence),))
        events = (Event(at, "incident_opened", status),)
        return replace(model, id=name, opened=at, closed=at, events=events, diagnosis=diagnosis)

    return closed


def test_cleared_suspicions_give_way_to_outages_and_proofs(closed, tmp_path):
    earlier = IncidentStore(tmp_path / "kept")
    earlier.put(closed("hang", 1, Status.HUNG))
    earlier.put(closed("proof", 2, confidence=Confidence.PROVED))
    earlier.flush()

    store = IncidentStore(tmp_path / "kept", max_incidents=4)
    for at in range(3, 10):
        store.put(closed(f"suspicion-{at}", at))
        store.flush()

    assert sorted(os.listdir(tmp_path / "kept")) == ["hang", "proof", "suspicion-8", "suspicion-9"]


def test_an_incident_that_has_just_closed_is_kept_among_old_outages(closed, tmp_path):
    store = IncidentStore(tmp_path / "kept", max_incidents=10)
    for at in range(1, 11):
        store.put(closed(f"hang-{at}", at, Status.HUNG))
    store.put(closed("suspicion", 11))
    store.flush()

    assert set(os.listdir(tmp_path / "kept")) == {"suspicion", *(f"hang-{at}" for at in range(2, 11))}


@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_only_their_owner_can_read_incidents(closed, tmp_path, is_from_an_earlier_release):
    folder = tmp_path / "kept"
    if is_from_an_earlier_release:
        folder.mkdir(0o755)
    store = IncidentStore(folder)
    store.put(closed("hang", 1))
    store.set_note("hang", "copied", "yes")
    store.flush()

    modes = {path.name: path.stat().st_mode & 0o777 for path in (folder, *folder.rglob("*"))}
    assert modes == {"kept": 0o700, "hang": 0o700, "incident.json": 0o600, "copied": 0o600}
