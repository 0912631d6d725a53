"""Whole episodes of unanswered requests on real vLLM, with clients that give up and a load balancer that drains."""

import contextlib
import itertools
import time

import httpx
import pytest

from tests.scorecard.random_places import REQUESTS, Bench
from tests.support.processes import by_name
from tests.vllm.environments import CURRENT

pytestmark = [pytest.mark.release(CURRENT), pytest.mark.thorough]

NUMBERS = itertools.count(10_000)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        bench = Bench(stack, tmp_path_factory.mktemp("episodes"), "tp1", stall_seconds=3)
        bench.client.stop()
        yield bench


@pytest.fixture
def bench(shared):
    """Each episode must end in health, as one incident."""
    earlier = len(shared.server.incidents())
    yield shared
    shared.places.release()
    shared.server.status_becomes("healthy", 5)
    assert len(shared.server.incidents()) == earlier + 1


def is_answered(bench, way, timeout):
    route, body = REQUESTS[way](next(NUMBERS))
    with contextlib.suppress(httpx.TimeoutException):
        body = {"model": "tiny", "max_tokens": 4, **body}
        return httpx.post(bench.server.vllm_url + route, json=body, timeout=timeout, trust_env=False).is_success
    return False


def is_ready(bench):
    return bench.server.get("/ready").status_code == 200


def block(bench, function):
    bench.places.block(bench.place_named(function))
    time.sleep(1)


def ask_until_drained(bench, way, timeout):
    bench.server.until(lambda: not is_answered(bench, way, timeout) and not is_ready(bench), 15)


def test_short_timeouts_drain_it_and_it_becomes_ready_without_traffic(bench):
    block(bench, "AsyncMPClient.add_request_async")
    ask_until_drained(bench, "chat", 0.5)
    bench.server.until(lambda: is_ready(bench), 15)
    assert bench.server.diagnose()["status"] == "degraded"
    ask_until_drained(bench, "chat", 0.5)

    bench.places.release()

    bench.server.until(lambda: is_ready(bench), 15)
    assert is_answered(bench, "chat", 10)


def test_it_stays_drained_without_traffic_while_the_tokenizer_is_stuck(bench):
    block(bench, "TokenizerPool.__call__")
    ask_until_drained(bench, "completion", 1)
    assert not is_answered(bench, "completion", 1)  # so that each of the tokenizer's four threads has a job
    time.sleep(12)
    assert not is_ready(bench)
    assert "is stuck in one job" in bench.server.diagnose()["findings"][0]["summary"]

    bench.places.release()

    bench.server.until(lambda: is_ready(bench), 3)
    assert is_answered(bench, "completion", 10)


def test_an_output_handler_that_awaits_for_ever_is_among_the_tasks(bench):
    place = bench.place_named("AsyncMPClient.get_output_async")
    bench.places.block(place)
    time.sleep(1)
    assert not is_answered(bench, "chat", 5)

    tasks = bench.server.until(lambda: by_name(bench.server.diagnose())["frontend0"]["tasks"])

    assert any(place.is_frame(frame) for task in tasks for frame in task["stack"])
    bench.places.release()
    assert is_answered(bench, "chat", 10)


def test_a_stuck_grammar_is_one_incident_and_never_drains(bench):
    block(bench, "._create_grammar")
    for _ in range(3):
        assert not is_answered(bench, "grammar", 5)
        time.sleep(1.5)
        assert (bench.server.diagnose()["status"], is_ready(bench)) == ("degraded", True)
    assert is_answered(bench, "chat", 10)

    bench.places.release()

    assert is_answered(bench, "grammar", 10)
