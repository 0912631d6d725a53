"""An autostarted sidecar treats each deployment by that deployment's own settings."""

import json
import logging
import os
import re

import pytest

from stallscope import settings
from stallscope.cli import serving
from stallscope_probe import from_sidecar
from stallscope_probe.journal import layout
from tests.support.processes import until
from tests.support.receivers import Receiver
from tests.support.stories import beats, hung


def leave(job, **own):
    """As the probe does under STALLSCOPE_AUTOSTART."""
    variables = {f"STALLSCOPE_{name.upper()}": value for name, value in own.items()}
    file = job.folder / (job.frontend.journal.name + layout.SETTINGS_SUFFIX)
    file.write_text(json.dumps(variables))
    return file


@pytest.fixture
def autostarted(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("stallscope"), "handlers", [])
    sidecars = []

    def start(**first):
        chosen = settings.load(dir=tmp_path / "journals", state_dir=tmp_path / "state", **first)
        sidecars.append(serving.start_sidecar(chosen, is_autostarted=True))
        return sidecars[-1]

    yield start
    sidecars[0].stop()
    logging.getLogger("stallscope").setLevel(logging.NOTSET)


@pytest.mark.parametrize("first", ["terminate", "report"])
def test_only_the_deployment_that_asks_for_it_is_killed_and_posted(start, autostarted, first):
    jobs = {name: hung(start(name=name)) for name in ("reports", "mistypes", "silent", "terminates")}
    with Receiver() as firsts, Receiver() as own:
        leave(jobs["reports"], on_hang="report", webhook_url=own.url)
        leave(jobs["mistypes"], on_hang="terminate", hang_seconds="10m")
        leave(jobs["terminates"], on_hang="terminate")
        sidecar = autostarted(on_hang=first, webhook_url=firsts.url)

        until(lambda: sidecar.tally().terminations and own.asked)
        sidecar.stop()

    assert {deployment.status for deployment in sidecar.diagnosis().deployments} == {"hung"}
    assert [name for name, job in jobs.items() if job.holders.living() != job.processes] == ["terminates"]
    assert list(sidecar.terminator._due) == [jobs["terminates"].frontend.journal.name]
    assert {body["deployment"] for body in own.bodies} == {"reports"}
    assert firsts.asked == []


def test_limits_and_canaries_are_each_deployments_own(start, autostarted):
    leave(start(name="patient"), stall_seconds="30", canary_url="http://127.0.0.1:1")
    leave(start(name="plain"))

    loop = autostarted(stall_seconds=1, canary_url="http://127.0.0.1:2")._loop

    limits = {found.context.now.name: found.context.limits.stall_seconds for found in loop.view.assessments}
    assert limits == {"patient": 30, "plain": 5}
    assert list(loop._canaries._senders) == [("http://127.0.0.1:1", None, 30)]


@pytest.mark.skipif(os.geteuid() != 0, reason="another UID needs root")
def test_settings_that_another_user_left_beside_a_journal_do_not_count(start, autostarted):
    os.chown(leave(start(), stall_seconds="30"), 2000, 2000)

    [assessment] = autostarted()._loop.view.assessments

    assert assessment.context.limits.stall_seconds == 5


@pytest.mark.skipif(os.geteuid() != 0, reason="another UID needs root")
def test_another_users_deployment_chooses_its_limits_but_no_address(start, autostarted):
    leave(job := start(), stall_seconds="30", canary_url="http://127.0.0.1:1")
    for file in job.folder.iterdir():
        os.chown(file, 2000, 2000)

    loop = autostarted()._loop

    assert [assessment.context.limits.stall_seconds for assessment in loop.view.assessments] == [30]
    assert loop._canaries._senders == {}


def test_a_hang_reaches_vllms_log_once_through_a_process_that_can_write_it(start, autostarted, caplog):
    job = hung(start(name="line\nbreak"))
    messages = from_sidecar.Messages(job.engines[0].journal)  # the front end's probe has none

    def relayed():
        beats(job, 0)
        messages.look()
        return [record for record in caplog.records if record.name == "vllm.stallscope"]

    sidecar = autostarted(page_url="http://page.example")
    until(lambda: relayed() and sidecar.incidents.note(sidecar.incidents.summaries()[0].id, "logged-by-vllm"))
    sidecar.stop()

    headline, report = relayed()
    assert (headline.levelname, report.levelname) == ("ERROR", "WARNING")
    assert re.fullmatch(
        r"stallscope: line.nbreak hung at .* \(proved\), culprit rank1\. .* http://page.example/\S+",
        headline.message,
    )
    assert "Culprits: rank1" in report.message
    assert all(line.startswith("stallscope: ") for line in report.message.splitlines())


def test_a_token_that_cannot_be_used_does_not_open_the_routes():
    own, [mistake, _] = settings.of_variables({"STALLSCOPE_TOKEN": "sésame"})

    assert own.token
    assert mistake.startswith("STALLSCOPE_TOKEN is not usable.")


def test_a_misspelled_name_is_pointed_out_and_other_variables_are_not():
    others = ("HOME", "BIND", "RUNBOOK_URL", "LAUNCH", "SERVICE_HOST", "SERVICE_PORT", "PORT_9828_TCP", "PROBE")

    [mistake] = settings.misspelled({f"STALLSCOPE_{name}": "x" for name in ("ONHANG", *others)})

    assert mistake.endswith("Did you mean STALLSCOPE_ON_HANG?")
