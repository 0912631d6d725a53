import email.utils
import itertools
import logging
import threading
import time
from dataclasses import replace

import pytest

from stallscope import settings
from stallscope.model.diagnosis import Event
from stallscope.model.errors import InputError
from stallscope.watch import webhook
from stallscope_exporters import chat
from tests.support.processes import free_port, until
from tests.support.receivers import Receiver
from tests.support.sidecars import SteppedSidecar, later, watch, with_wrong_dtype
from tests.support.stories import hung

SECRET = "T000/B000/hush"


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setattr(webhook, "_PACE_SECONDS", 0)
    with Receiver() as receiver:
        yield receiver


def posting(url, *jobs, **options):
    def outlets(tracker):
        def link_to(incident):
            return chat.link_to(incident, "http://page.example")

        return [webhook.Webhook(tracker, lambda name: f"{url}/{SECRET}", link_to, chat.text)]

    return SteppedSidecar(*jobs, outlets=outlets, **options)


def deliver(sidecar):
    sidecar._outlets[0].deliver(is_urgent=True)


def events(receiver):
    return [body["event"] for body in receiver.bodies]


def test_a_kill_is_announced_before_it_is_made_and_its_deaths_are_one_post(start, receiver):
    job, living = hung(start(name="<!channel>\n")), []
    receiver.answer = lambda path: living.append(len(job.holders.living())) or (200, {})
    sidecar = posting(receiver.url, folder=job.folder, on_hang="terminate")

    deliver(watch(watch(sidecar)))

    assert events(receiver) == ["incident_opened", "terminating", "process_ended"]
    assert living[:2] == [4, 4]
    [incident], (opened, terminating, _) = sidecar.incidents.summaries(), receiver.bodies
    assert (opened["incident"], opened["status"], opened["culprits"]) == (incident.id, "hung", ["rank1"])
    assert opened["text"].startswith("&lt;!channel&gt;\\n is hung: collective_mismatch (proved), culprit rank1.")
    assert opened["text"].endswith(f" http://page.example/?incident={incident.id}")
    assert "can be restarted, because the hang is proved" in terminating["text"]


def test_each_start_has_one_ending_however_late_its_last_death_is_seen(a_job, receiver):
    sidecar = posting(receiver.url, with_wrong_dtype(a_job(tp=2)))
    sidecar.step()
    incident = sidecar.incidents.get(sidecar.incidents.summaries()[0].id)
    kinds = ["process_ended", "process_ended", "restarted", "process_ended", "process_ended"]
    history = tuple(Event(time.time() - 600 + 100 * index, kind) for index, kind in enumerate(kinds))
    sidecar.incidents.put(replace(incident, events=history, closed=time.time()))

    deliver(sidecar)

    assert events(receiver) == ["process_ended", "restarted", "process_ended"]


def test_the_next_sidecar_posts_what_the_last_could_not_and_only_that(start, receiver):
    job = hung(start())
    receiver.answer = lambda path: (200 if events(receiver) == ["incident_opened"] else 503, {})
    watch(watch(posting(receiver.url, folder=job.folder, on_hang="terminate")))
    receiver.asked.clear()
    receiver.answer = lambda path: (200, {})

    for _ in range(2):
        deliver(posting(receiver.url, folder=job.folder))

    assert events(receiver) == ["terminating", "process_ended"]


def test_a_new_address_is_not_told_of_closed_incidents(a_job, receiver):
    earlier = SteppedSidecar(job := with_wrong_dtype(a_job(tp=2)))
    earlier.step()
    [summary] = earlier.incidents.summaries()
    earlier.incidents.put(replace(earlier.incidents.get(summary.id), closed=time.time()))
    earlier.incidents.flush()

    deliver(posting(receiver.url, job))

    assert receiver.asked == []


@pytest.mark.parametrize("is_date", [False, True])
def test_retry_after_holds_even_before_a_kill(a_job, receiver, is_date):
    wait = email.utils.formatdate(time.time() + 600, usegmt=True) if is_date else "600"
    receiver.answer = lambda path: (429, {}, ("Retry-After", wait))
    sidecar = posting(receiver.url, with_wrong_dtype(a_job(tp=2)))
    sidecar.step()

    posts = []
    for seconds in (0, 500, 602):
        with later(seconds):
            deliver(sidecar)
        posts.append(len(receiver.asked))

    assert posts == [1, 1, 2]


def test_posts_are_a_second_apart(start):
    times = []
    with Receiver(lambda path: times.append(time.monotonic()) or (200, {})) as receiver:
        job = hung(start())
        watch(watch(SteppedSidecar(folder=job.folder, on_hang="terminate")))
        deliver(posting(receiver.url, folder=job.folder))

    assert [second - first >= 1 for first, second in itertools.pairwise(times)] == [True, True]


def test_a_receiver_that_never_answers_does_not_prevent_a_kill(start, receiver, monkeypatch):
    monkeypatch.setattr("stallscope.watch.recovery._LAST_WORD_SECONDS", 0.1)
    receiver.answer, job = receiver.never, hung(start())

    watch(posting(receiver.url, folder=job.folder, on_hang="terminate"))

    assert job.holders.living() == []
    receiver.closing.set()
    until(lambda: not any(thread.name == "webhook" for thread in threading.enumerate()))


def test_no_secret_shows_anywhere(a_job, caplog):
    caplog.set_level(logging.DEBUG, "stallscope")
    sidecar = posting(f"http://127.0.0.1:{free_port()}", with_wrong_dtype(a_job(tp=2)))
    sidecar.step_until_stored()
    deliver(sidecar)
    with pytest.raises(InputError, match="STALLSCOPE_WEBHOOK_URL") as refusal:
        settings.load(webhook_url=f"hooks.example/{SECRET}")

    shown = caplog.text + "".join(sidecar.http.get(route).text for route in ("/diagnose", "/metrics", "/incidents"))
    shown += str(refusal.value) + repr(settings.load(webhook_url=f"https://hooks.example/{SECRET}", token="hush"))
    shown += "".join(f"{file} {file.read_text()}" for file in sidecar.state.rglob("*") if file.is_file())
    assert "hush" not in shown
    assert "The webhook cannot be reached" in shown
    assert 'source_up{source="webhook"} 0' in shown
