"""What the sidecar cannot see is never healthy, however it is asked."""

import logging
import shutil
from unittest import mock

import pytest

from stallscope import rules
from stallscope_probe.journal.codes import Unrecorded
from tests.support.nodes import settle, spread
from tests.support.processes import samples
from tests.support.sidecars import SteppedSidecar, later, with_wrong_dtype


def statuses(sidecar):
    """By each way of asking."""
    get = sidecar.http.get
    scraped = [s for q in ("", "?deployment=tiny") for s in samples(get(f"/metrics{q}").text)]
    return {
        *(
            get(f"/{route}{q}").json()["status"]
            for route in ("diagnose", "health/vllm")
            for q in ("", "?deployment=tiny")
        ),
        *(each["status"] for each in get("/diagnose").json()["deployments"]),
        *(each.labels["status"] for each in scraped if each.name == "stallscope_status" and each.value),
    }


def reasons(sidecar):
    return " ".join(sidecar.http.get("/diagnose?deployment=tiny").json()["blind_spots"])


def test_a_stuck_loop(a_job):
    sidecar = SteppedSidecar(a_job(tp=2).warm())
    assert sidecar.step() and statuses(sidecar) == {"healthy"}

    with later(6):
        assert (statuses(sidecar), "out of date" in reasons(sidecar)) == ({"unknown"}, True)


def test_an_absent_peer(a_job):
    job = a_job(tp=2).warm()
    here, _ = nodes = spread(job, job.ranks, [])
    assert settle(nodes) and statuses(here) == {"healthy"}

    here.links[1].is_cut = True
    here.pull()
    with later(3):
        here.step()
        assert (statuses(here), "node1:9828 cannot be reached" in reasons(here)) == ({"unknown"}, True)


def test_a_removed_folder_in_which_a_hang_is_still_found(a_job):
    job = a_job(tp=2).warm()
    sidecar = SteppedSidecar(job)
    sidecar.step()

    shutil.rmtree(job.folder)
    sidecar.step()
    assert (statuses(sidecar), "was deleted" in reasons(sidecar)) == ({"unknown"}, True)

    job.ranks[0].opens().issue(site="embedding").waits()
    job.ranks[1].opens().gathers().waits()
    with later(2):
        assert sidecar.step()["status"] == "hung"


def test_each_blind_spot_has_its_code_beside_its_text(a_job):
    job = with_wrong_dtype(a_job(tp=3))
    job.ranks[0].recorder.blind_spot(Unrecorded.KV_TRANSFERS, "KV transfers are not tracked")
    job.ranks[0].journal.add_fact("blind_spot", text="is from an older probe")
    job.ranks[0].journal.add_fact("patch", id="medusa-tp", state="off", reason="why", code="turned_off")
    (job.folder / f"{job.ranks[2].journal.name}.journal").write_text("damaged")
    sidecar = SteppedSidecar(job)

    whole = sidecar.step_until_stored()
    routes = ("diagnose?deployment=tiny", f"incidents/{whole['findings'][0]['incident']}", "diagnose?deployment=typo")
    one, stored, missing = (sidecar.http.get(f"/{route}").json() for route in routes)

    own = ["members_missing", "kv_transfers", "other", "evidence_failed"]
    for told, codes in (
        *((each, ["journal_unreadable", *own]) for each in (whole, one)),
        (stored, own),
        (missing, ["no_such_deployment"]),
    ):
        assert [(each["code"], each["text"]) for each in told["blind_spot_details"]] == list(
            zip(codes, told["blind_spots"], strict=True)
        )
    assert whole["patches"][0]["code"] == "turned_off"


@pytest.mark.parametrize("route", ["health/vllm", "incidents"])
def test_a_name_that_matches_nothing_lists_those_that_exist(a_job, route):
    sidecar = SteppedSidecar(a_job(name="b"), a_job(name="a"))
    sidecar.step()

    assert sidecar.http.get(f"/{route}?deployment=typo").json()["deployments"] == ["a", "b"]
    assert "deployments" not in sidecar.http.get(f"/{route}?deployment=a").json()


def test_names_that_are_not_utf8_reach_every_route(a_job):
    job = a_job(name=b"caf\xe9".decode(errors="surrogateescape"))
    (job.folder / b"\xff.journal".decode(errors="surrogateescape")).touch()
    job.ranks[0].dies()
    sidecar = SteppedSidecar(job)
    [finding] = sidecar.step()["findings"]

    routes = (
        "metrics",
        "incidents",
        "peer/snapshot",
        "diagnose?format=text",
        f"incidents/{finding['incident']}/bundle",
    )
    assert (finding["deployment"], {sidecar.http.get(f"/{route}").status_code for route in routes}) == ("caf?", {200})


@pytest.mark.swallows("hit an internal error")
def test_each_kind_of_error_in_the_rules_is_logged_once(a_job, caplog):
    sidecar = SteppedSidecar(a_job())

    for error in (KeyError, KeyError, ValueError):
        with mock.patch.object(rules.verdicts, "find", side_effect=error):
            assert sidecar.step()["status"] == "unknown"

    assert [record.exc_info[0] for record in caplog.records if record.levelno == logging.ERROR] == [
        KeyError,
        ValueError,
    ]
