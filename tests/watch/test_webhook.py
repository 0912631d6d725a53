import logging

import pytest

from stallscope import settings
from stallscope.model.errors import InputError
from stallscope.watch import webhook
from stallscope_exporters import chat
from tests.support.processes import free_port, until
from tests.support.receivers import Receiver
from tests.support.sidecars import SteppedSidecar, watch, with_wrong_dtype
from tests.support.stories import hung

SECRET = "T000/B000/hush"


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setattr(webhook, "_BACK_OFF_SECONDS", (0.01,) * 5)
    with Receiver() as receiver:
        yield receiver


def telling(url, *jobs, **options):
    hook = webhook.Webhook(f"{url}/{SECRET}", "http://page.example/", chat.text)
    return hook, SteppedSidecar(*jobs, on_event=hook.tell, more=lambda store: {"webhook": hook}, **options)


def test_each_event_is_posted_in_order_though_the_receiver_fails_at_first(start, receiver):
    failures = [(503, {}), (429, {})]
    receiver.answer = lambda path: failures.pop() if failures else (200, {})
    job = hung(start(name="<!channel>\n"))
    hook, sidecar = telling(receiver.url, folder=job.folder, terminates=True)

    watch(sidecar)
    until(lambda: not job.holders.living())
    watch(sidecar)
    hook.flush(30)

    [incident], (first, second, *told) = sidecar.incidents.summaries(), receiver.bodies
    assert first == second == told[0]
    assert [each["event"] for each in told] == [each.event for each in incident.events]
    assert (first["incident"], first["status"], first["culprits"]) == (incident.id, "hung", ["rank1"])
    assert first["text"].startswith("&lt;!channel&gt;\\n is hung: collective_mismatch (proved), culprit rank1.")
    assert first["text"].endswith(f" http://page.example/?incident={incident.id}")
    assert "for a restart, since the hang is proved" in told[1]["text"]


def test_a_receiver_that_never_answers_delays_nothing_and_fills_no_memory(start, receiver):
    receiver.answer, job = receiver.never, hung(start())
    hook, sidecar = telling(receiver.url, folder=job.folder, terminates=True)

    watch(sidecar)
    until(lambda: not job.holders.living())
    incident = watch(sidecar).incidents.get(sidecar.incidents.summaries()[0].id)
    for _ in range(3 * webhook.MAX_PENDING):
        hook.tell(incident, incident.events[-1])

    assert (len(hook._pending), hook._pending[0]["event"]) == (webhook.MAX_PENDING, "terminating")


def test_the_address_shows_nowhere(a_job, receiver, caplog):
    caplog.set_level(logging.DEBUG, "stallscope")
    hook, sidecar = telling(f"http://127.0.0.1:{free_port()}", with_wrong_dtype(a_job(tp=2)))
    sidecar.step_until_stored()
    hook.flush(30)
    with pytest.raises(InputError, match="STALLSCOPE_WEBHOOK_URL") as refusal:
        settings.load(webhook_url=f"hooks.example/{SECRET}")

    shown = caplog.text + "".join(sidecar.http.get(route).text for route in ("/diagnose", "/metrics", "/incidents"))
    shown += str(refusal.value) + repr(settings.load(webhook_url=f"https://hooks.example/{SECRET}"))
    assert ("hush" in shown, "The webhook cannot be reached" in shown) == (False, True)
    assert 'source_up{source="webhook"} 0' in shown
