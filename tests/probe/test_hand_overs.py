"""The probe's looks at hand-overs, on real threads, queues, event loops and children."""

import asyncio
import contextlib
import itertools
import queue
import signal
import subprocess
import threading
from unittest import mock

import pytest

from stallscope_probe.hooks.vllm import hand_overs
from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import HandOver
from stallscope_probe.recording import gauges
from stallscope_probe.recording.state import REQUESTS
from tests.support.processes import until

TIMES = itertools.count(10)


class Thing:
    def __init__(self, **fields):
        vars(self).update(fields)


@pytest.fixture
def recorder(a_job, monkeypatch):
    monkeypatch.setattr(REQUESTS, "recorder", a_job().frontend.recorder)
    return REQUESTS.recorder


def state(recorder, hand_over):
    for _ in range(2):
        gauges.look_at_hand_overs(recorder, next(TIMES))
    return {0: "unwatched", 1: "moves"}.get(recorder.words[layout.FIRST_HAND_OVER + hand_over], "held")


@contextlib.contextmanager
def engine_with(recorder, loop):
    engine, started = Thing(input_queue=queue.Queue(), output_queue=queue.Queue()), threading.Event()
    thread = threading.Thread(target=loop, args=(engine.output_queue, started), daemon=True)
    thread.start()
    started.wait()
    hand_overs._run_engine(recorder, engine)
    yield engine
    engine.output_queue.put(None)
    thread.join()


def test_a_socket_thread_that_has_ended_is_held(recorder):
    def process_output_sockets(outputs, started):
        started.set()
        while outputs.get():
            pass

    with engine_with(recorder, process_output_sockets):
        until(lambda: state(recorder, HandOver.SEND) == "moves")

    assert state(recorder, HandOver.SEND) == "held"


def test_one_that_waits_in_an_unknown_way_is_not_judged(recorder):
    def process_output_sockets(outputs, started):
        started.set()
        until(outputs.qsize)

    with engine_with(recorder, process_output_sockets):
        assert state(recorder, HandOver.SEND) == state(recorder, HandOver.RECEIVE) == "unwatched"


def test_requests_may_wait_through_an_rpc(recorder):
    engine = Thing(input_queue=queue.Queue(), output_queue=queue.Queue())
    hand_overs._run_engine(recorder, engine)
    engine.input_queue.put("request")

    def collective_rpc():
        return state(recorder, HandOver.ADMIT)

    assert (collective_rpc(), state(recorder, HandOver.ADMIT)) == ("moves", "held")


@pytest.mark.parametrize("is_asynchronous", [True, False])
def test_a_blocked_loop_counts_only_while_it_serves_an_asynchronous_engine(recorder, is_asynchronous):
    server, client = Thing(started=True, should_exit=False), Thing(outputs_queue=asyncio.Queue())
    hand_overs._clients.clear()
    hand_overs._clients.update([client] * is_asynchronous)

    async def blocks():
        hand_overs._serve(recorder, server)
        client.outputs_queue.put_nowait("statistics, before any handler has started")
        state(recorder, HandOver.ACCEPT)
        return state(recorder, HandOver.ACCEPT), state(recorder, HandOver.DELIVER)

    assert asyncio.run(blocks()) == (("held", "moves") if is_asynchronous else ("unwatched", "unwatched"))
    assert state(recorder, HandOver.ACCEPT) == "unwatched"


def test_a_server_has_listened_only_once_its_app_has_started(recorder):
    server = Thing(started=False, should_exit=False)
    hand_overs._clients.clear()

    async def starts():
        with mock.patch.object(recorder.journal, "add_fact") as add_fact:
            hand_overs._serve(recorder, server)
            await asyncio.sleep(0.1)
            assert not add_fact.called
            server.started = True
            await asyncio.sleep(0.1)
            add_fact.assert_called_once_with("identity", has_listened=True)

    asyncio.run(starts())


def test_outputs_that_nobody_takes_any_more_are_held(recorder):
    server, client = Thing(started=True, should_exit=False), Thing(outputs_queue=asyncio.Queue())
    hand_overs._clients.clear()
    hand_overs._clients.add(client)

    async def takes_one():
        hand_overs._serve(recorder, server)
        for output in range(2):
            client.outputs_queue.put_nowait(output)
        await client.outputs_queue.get()
        return state(recorder, HandOver.DELIVER)

    assert asyncio.run(takes_one()) == "held"


def test_the_coordinators_exit_status_is_left_for_vllm(recorder):
    with subprocess.Popen(["sleep", "600"]) as child:
        coordinator = Thing(proc=child)
        hand_overs._coordinate(None, coordinator)
        assert state(recorder, HandOver.COORDINATE) == "moves"

        child.kill()
        until(lambda: state(recorder, HandOver.COORDINATE) == "held")

        assert child.wait() == -signal.SIGKILL
