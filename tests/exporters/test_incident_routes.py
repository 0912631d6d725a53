from dataclasses import replace

import pytest

from tests.support.sidecars import SteppedSidecar, with_wrong_dtype


@pytest.fixture
def sidecar(a_job):
    sidecar = SteppedSidecar(with_wrong_dtype(a_job(tp=2)))
    incident = sidecar.incidents.get(sidecar.step_until_stored()["findings"][0]["incident"])
    for age in range(1, 5):
        sidecar.incidents.put(replace(incident, id=f"old-{age}", opened=incident.opened - age, closed=incident.opened))
    return sidecar


def test_the_list_is_whole_unless_a_page_of_it_is_asked_for(sidecar):
    whole = sidecar.http.get("/incidents").json()["incidents"]

    assert len(whole) == 5
    assert whole[0]["events"][0]["event"] == "incident_opened"
    assert sidecar.http.get("/incidents?offset=1&limit=2").json() == {"incidents": whole[1:3], "total": 5}
    assert sidecar.http.get("/incidents?limit=0").status_code == 422


@pytest.mark.parametrize("path", ["/incidents", "/incidents/old-1", "/diagnose"])
def test_an_answer_is_compressed_only_for_a_client_that_accepts_it(sidecar, path):
    compressed, plain = (sidecar.http.get(path, headers={"Accept-Encoding": kind}) for kind in ("gzip", "identity"))

    assert compressed.num_bytes_downloaded < plain.num_bytes_downloaded / 2
    assert "Content-Encoding" not in plain.headers
    assert compressed.json() == plain.json()


@pytest.mark.parametrize("path", ["/incidents", "/incidents/old-1"])
def test_an_answer_is_sent_again_only_once_it_has_changed(sidecar, path):
    known = {"If-None-Match": sidecar.http.get(path).headers["ETag"]}
    assert sidecar.http.get(path, headers=known).status_code == 304

    sidecar.incidents.put(replace(sidecar.incidents.get("old-1"), events=()))

    assert sidecar.http.get(path, headers=known).status_code == 200


def test_the_token_guards_the_web_pages_content(a_job):
    assert SteppedSidecar(a_job(), token="sesame").http.get("/page/changes").status_code == 401
