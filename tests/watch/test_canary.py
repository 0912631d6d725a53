"""The canary, and what `terminate-confirmed` makes of it. vLLM's answers are stood in for."""

import threading

import pytest

from stallscope import settings
from stallscope.model.errors import InputError
from stallscope.watch import canaries
from stallscope.watch.canaries import Canaries
from stallscope_probe.journal.layout import CANARY_QUERY, HandOver, Phase
from stallscope_probe.recording import ledger
from tests.support.processes import free_port, until
from tests.support.receivers import Receiver
from tests.support.sidecars import SteppedSidecar, later, watch
from tests.support.stories import at_rest, beats, hung, independent, loses, stalled, watches

TIMED_OUT = 503, {"reason": "probe_timeout"}


@pytest.fixture
def vllm():
    with Receiver() as receiver:
        yield receiver


def asking(vllm, job, on_hang="terminate-confirmed"):
    sidecar = SteppedSidecar(folder=job.folder, on_hang=on_hang)
    sidecar._loop._canaries = Canaries(vllm.url, "key", 30)  # a patience that no slow machine uses up
    return sidecar


def settled(sidecar, job, seconds):
    """Once any canary is back, and any kill made."""
    beats(job, seconds)
    with later(seconds):
        sidecar.step()
        sidecar._sample_vitals()
    watch(sidecar, seconds)
    until(lambda: not any(thread.name == "canary" for thread in threading.enumerate()))
    watch(sidecar, seconds)
    with later(seconds):
        [deployment] = sidecar.step()["deployments"]
    return deployment


@pytest.mark.parametrize(
    ("answer", "result", "status", "is_ended"),
    [
        (TIMED_OUT, "unanswered", "hung", True),
        ((200, {}), "answered", "degraded", False),
        *(((code, {}), "refused", "hung", False) for code in (401, 404, 429, 503)),
    ],
)
def test_only_a_hang_whose_canary_went_unanswered_is_ended(start, vllm, answer, result, status, is_ended):
    job, vllm.answer = stalled(start()), lambda path: answer
    sidecar = asking(vllm, job)
    early = settled(sidecar, job, 6)
    assert (early["canary"]["result"], early["status"], early["ready"]) == (result, "degraded", result == "answered")
    assert job.holders.living() == job.processes

    assert settled(sidecar, job, 70)["status"] == status

    until(lambda: job.holders.living() == ([] if is_ended else job.processes))
    after = settled(sidecar, job, 70)
    assert (after["status"], after["ready"]) == (status, result == "answered")
    [incident] = sidecar.incidents.summaries()
    assert (incident.closed, bool(incident.terminated)) == (None, is_ended)
    assert sidecar.incidents.get(incident.id).diagnosis.deployments[0].canary.result == result
    assert {each.headers["Authorization"] for each in vllm.asked} == {"Bearer key"}


def test_terminate_alone_ends_no_suspicion(start, vllm):
    job, vllm.answer = stalled(start()), lambda path: TIMED_OUT
    sidecar = asking(vllm, job, on_hang="terminate")

    assert [settled(sidecar, job, seconds)["status"] for seconds in (6, 70)] == ["degraded", "hung"]
    assert job.holders.living() == job.processes


def test_one_canary_is_out_at_a_time_and_its_silence_so_far_ends_nothing(start, vllm):
    job, vllm.answer = stalled(start()), vllm.never
    sidecar = asking(vllm, job)

    for seconds in (6, 40, 70):
        beats(job, seconds)
        watch(sidecar, seconds)
        until(lambda: vllm.asked)

    assert (len(vllm.asked), job.holders.living()) == (1, job.processes)


@pytest.mark.parametrize("state", ["healthy", "proved", Phase.LOADING, Phase.SLEEPING])
def test_none_is_sent_without_a_suspicion_or_to_a_server_that_does_not_serve(start, vllm, state):
    job = start()
    if state == "proved":
        hung(job)
    elif state != "healthy":
        for rank in stalled(job).ranks:
            rank.recorder.enter_phase(state)

    assert (settled(asking(vllm, job), job, 70)["canary"], vllm.asked) == (None, [])


def test_a_release_without_health_generate_is_asked_for_one_token(vllm):
    answers = {"/health_generate": (404, {}), "/v1/models": (200, {"data": [{"id": "tiny"}]})}
    vllm.answer = lambda path: answers.get(path, (200, {}))

    sent = canaries.send(vllm.url, None, 1, replica=1)

    assert (sent.result, sent.route) == ("answered", "/v1/completions")
    assert vllm.asked[-1].body == {"model": "tiny", "prompt": "Hi", "max_tokens": 1, "stream": False}
    assert vllm.asked[-1].headers["X-data-parallel-rank"] == "1"


def test_a_canary_takes_the_route_of_the_stuck_requests_and_names_itself(vllm):
    assert canaries.send(vllm.url, None, 5, "chat stream").route == "/v1/chat/completions"
    assert (vllm.asked[-1].path, vllm.asked[-1].body["stream"]) == (f"/v1/chat/completions?{CANARY_QUERY}", True)


def test_a_server_without_a_tokenizer_gets_a_token_id(vllm):
    vllm.answer = lambda path: (400 if (vllm.asked[-1].body or {}).get("prompt") == "Hi" else 200, {})

    assert (canaries.send(vllm.url, None, 5, "request").result, vllm.asked[-1].body["prompt"]) == ("answered", [1])


def test_none_is_sent_for_requests_that_wait_for_remote_kv(start, vllm):
    job = at_rest(start())
    loses(job.engines[0], requests=3, lost=3)

    deployment = settled(asking(vllm, job, on_hang="terminate"), job, 71)

    assert (deployment["status"], deployment["ready"], vllm.asked) == ("hung", False, [])


@pytest.mark.parametrize("answer", [(200, {}), TIMED_OUT])
def test_a_server_on_another_port_speaks_neither_for_nor_against_this_one(start, vllm, answer):
    job, vllm.answer = stalled(start()), lambda path: answer
    job.frontend.recorder.journal.add_fact("identity", port=1, has_listened=True)
    sidecar = asking(vllm, job)

    settled(sidecar, job, 6)
    deployment = settled(sidecar, job, 70)

    assert (deployment["canary"]["result"], deployment["status"], deployment["ready"]) == ("refused", "hung", False)
    assert job.holders.living() == job.processes


@pytest.mark.parametrize("arrives", [True, False])
def test_an_answer_counts_only_if_this_api_server_saw_the_canary(start, vllm, arrives):
    job = stalled(start())
    ledger.set_engines(job.frontend.recorder, 1)
    ledger.publish(job.frontend.recorder, [])

    def answer(path):
        if arrives:
            ledger.count_canary(job.frontend.recorder)
        return 200, {}

    vllm.answer = answer
    deployment = settled(asking(vllm, job), job, 6)

    assert (deployment["canary"]["result"], deployment["ready"]) == ("answered" if arrives else "refused", arrives)


@pytest.mark.parametrize("answering", [0, 1])
def test_an_answer_counts_only_if_the_stuck_replica_gave_it(a_job, vllm, answering):
    job = independent(a_job)
    watches(job.engines[1], HandOver.RECEIVE, held=True)

    def answer(path):
        job.ranks[answering].opens().awaits("rpc")
        return 200, {}

    vllm.answer = answer
    with job.locks():
        deployment = settled(asking(vllm, job, on_hang="terminate"), job, 6)

    assert vllm.asked[-1].headers["X-data-parallel-rank"] == "1"
    assert (deployment["canary"]["result"], deployment["ready"]) == ("answered" if answering else "refused", answering)


def test_silence_confirms_and_a_wrong_address_does_not(vllm):
    vllm.answer = vllm.never

    assert canaries.send(vllm.url, None, 0).result == "unanswered"
    assert canaries.send(f"http://127.0.0.1:{free_port()}", None, 0).result == "refused"


def test_terminate_confirmed_needs_a_canary():
    with pytest.raises(InputError, match="Set STALLSCOPE_CANARY_URL"):
        settings.check_for_a_sidecar(settings.load(on_hang="terminate-confirmed"))
    assert settings.load(canary_url=" http://127.0.0.1:8000/v1/\n").canary_url == "http://127.0.0.1:8000"
