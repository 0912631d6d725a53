import io
import tarfile
import time

import pytest

from tests.support.processes import samples
from tests.support.sidecars import SteppedSidecar, with_wrong_dtype

HOSTILE = 'a"b\n\x1b[31m```<script>'


@pytest.fixture
def sidecar(a_job):
    sidecar = SteppedSidecar(a_job(name="good").warm(steps=()), with_wrong_dtype(a_job(tp=2, name="bad")))
    sidecar.step()
    return sidecar


def test_the_diagnosis_has_the_public_fields(sidecar):
    diagnosis = sidecar.http.get("/diagnose").json()

    assert (diagnosis["schema"], diagnosis["status"]) == (1, "degraded")
    assert diagnosis.keys() >= {"findings", "processes", "patches", "blind_spots"}
    fields = {
        "deployment",
        "verdict",
        "confidence",
        "summary",
        "culprits",
        "waiting",
        "known_bug",
        "advice",
        "incident",
    }
    assert diagnosis["findings"][0].keys() >= fields
    rank = diagnosis["processes"][0]
    assert rank.keys() >= {"host", "pid", "stack", "scheduler_output"}
    assert [rank[key] for key in ("deployment", "name", "roles", "steps", "collectives")] == [
        "bad",
        "rank0",
        ["worker"],
        {"real": 4, "dummy": 0, "empty": 0},
        {"tp": 19},
    ]


def test_the_scrape(sidecar):
    sidecar.jobs[1].ranks[0].issue()
    run, [incident] = sidecar.step()["deployments"][0]["run"], sidecar.http.get("/incidents").json()["incidents"]

    found = samples(sidecar.http.get("/metrics?deployment=bad").text)

    shown = {
        (s.name.removeprefix("stallscope_"), *(v for k, v in s.labels.items() if k != "deployment")): s.value
        for s in found
    }
    assert {
        key: value
        for key, value in shown.items()
        if value and key[0] not in ("last_progress_timestamp_seconds", "source_up", "build_info")
    } == {
        ("status", "degraded"): 1,
        ("finding", "proved", "", "collective_mismatch"): 1,
        ("culprit", "rank1"): 1,
        ("local_culprits",): 1,
        ("step_requests", "rank0"): 1,
        ("step_requests", "rank1"): 1,
        (
            "incident_info",
            "proved",
            "rank1",
            incident["fingerprint"],
            incident["id"],
            "",
            run,
            "collective_mismatch",
        ): 1,
        ("deployment_info", "serving", ""): 1,
        ("incidents_total", "collective_mismatch"): 1,
        ("collectives_total", "tp", "rank0"): 20,
        ("collectives_total", "tp", "rank1"): 19,
        ("sequence_lag", "tp", "rank1"): 1,
        ("steps_total", "real", "rank0"): 4,
        ("steps_total", "real", "rank1"): 4,
    }
    assert shown["last_progress_timestamp_seconds", "rank0"] == pytest.approx(time.time(), abs=600)
    assert (shown["source_up", "journals"], shown["incidents_total", "deadlock"]) == (1, 0)
    assert {s.labels.get("deployment") for s in found if "source_up" not in s.name and "build" not in s.name} == {"bad"}


def test_a_deployment_narrows_every_route(sidecar):
    for process in sidecar.jobs[1].processes:
        process.dies()
    incident = sidecar.step()["findings"][0]["incident"]
    get = sidecar.http.get

    assert [get(f"/health/vllm{query}").status_code for query in ("", "?deployment=bad", "?deployment=good")] == [
        503,
        503,
        200,
    ]
    assert get("/diagnose?deployment=good").json()["findings"] == []
    assert get("/incidents?deployment=good").json() == {"incidents": []}
    assert get(f"/incidents/{incident}?deployment=good").status_code == 404
    assert "bad" not in get("/metrics?deployment=good").text
    missing = get("/diagnose?deployment=typo").json()
    assert (missing["status"], missing["blind_spots"]) == (
        "unknown",
        ["No deployment is called 'typo'. The sidecar sees these: bad, good."],
    )


def test_a_bundle_holds_the_incident_and_its_reports(sidecar):
    [incident] = sidecar.http.get("/incidents").json()["incidents"]

    with tarfile.open(fileobj=io.BytesIO(sidecar.http.get(f"/incidents/{incident['id']}/bundle").content)) as bundle:
        assert [name.partition("/")[2] for name in bundle.getnames()] == ["incident.json", "report.txt", "report.md"]
        assert b"Culprits: rank1" in bundle.extractfile(f"{incident['id']}/report.txt").read()
    assert [sidecar.http.get(f"/incidents/{bad}").status_code for bad in ("none", "%2e%2e", "a%00")] == [404] * 3


def test_the_token_guards_all_but_metrics_and_health(a_job):
    sidecar = SteppedSidecar(a_job(), token="sesame")
    sidecar.step()

    def status(path, header=None):
        return sidecar.http.get(path, headers={"Authorization": header} if header else {}).status_code

    assert [status(path) for path in ("/health", "/health/vllm", "/ready", "/metrics")] == [200] * 4
    assert [status(path) for path in ("/diagnose", "/incidents", "/incidents/x", "/incidents/x/bundle")] == [401] * 4
    assert [status("/diagnose", header) for header in ("Bearer sesame", "Bearer x", b"Bearer \xff")] == [200, 401, 401]


def test_text_from_vllm_stays_text(a_job):
    sidecar = SteppedSidecar(with_wrong_dtype(a_job(tp=2, name=HOSTILE)))
    sidecar.step()

    text, markdown = (sidecar.http.get(f"/diagnose?format={form}").text for form in ("text", "markdown"))

    assert "\x1b" not in text + markdown
    assert 'a"b\\n\\x1b[31m' in text
    assert "script" not in markdown  # the bug report leaves out the deployment's name
    assert HOSTILE in {sample.labels.get("deployment") for sample in samples(sidecar.http.get("/metrics").text)}


def test_a_sidecar_that_has_stopped_reading_is_not_healthy(a_job):
    http = SteppedSidecar(a_job()).http

    assert (http.get("/health").status_code, http.get("/diagnose").json()["status"]) == (503, "unknown")
