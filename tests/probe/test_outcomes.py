"""The count of outcomes, behind a real uvicorn and read from the journal. Only vLLM's table of requests is imitated."""

import asyncio
import concurrent.futures
import json
import socket
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvicorn

from stallscope.sources.journal import JournalFile
from stallscope_probe.hooks.vllm import hand_overs, outcomes
from stallscope_probe.journal import layout
from stallscope_probe.recording import all_stacks, ledger
from stallscope_probe.recording.ledger import SECOND, Ledger, Unanswered, Way
from stallscope_probe.recording.state import REQUESTS
from tests.support.processes import until

CHAT = "/v1/chat/completions"


class Engine:
    """The app, with the parts of vLLM's output processor that the probe reads. A request's body says what to do."""

    def __init__(self):
        self.request_states, self.release = {}, threading.Event()
        self.pool = concurrent.futures.ThreadPoolExecutor(1, "tokenizer")

    def add_request(self, request):
        tokens = SimpleNamespace(token_ids=[])
        self.request_states[request.request_id] = SimpleNamespace(is_prefilling=False, detokenizer=tokens, queue=None)

    async def __call__(self, scope, receive, send):
        body = b""
        while (message := await receive()).get("more_body"):
            body += message["body"]
        if message["type"] == "http.disconnect":
            return
        order = json.loads(body + message["body"])
        tasks = [asyncio.create_task(self._answer(order, send)), asyncio.create_task(receive())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()

    async def _answer(self, order, send):
        if order.get("tokenize"):
            await asyncio.get_running_loop().run_in_executor(self.pool, self.release.wait)
        if order.get("id"):
            self.add_request(SimpleNamespace(request_id=order["id"]))
        async for _ in self._generate(order):
            pass
        await send({"type": "http.response.start", "status": order.get("status", 200)})
        await send({"type": "http.response.body", "body": b"x" * order.get("bytes", 1), "more_body": True})
        await send({"type": "http.response.body", "body": b"y"})

    async def _generate(self, order):
        while order.get("waits") and not self.release.is_set():
            await asyncio.sleep(0.01)
        yield


class Bench:
    def __init__(self, recorder, engine, port):
        self.engine, self.count, self._port, self.clients = engine, outcomes.of(recorder), port, []
        journal = recorder.journal
        self.file = JournalFile(Path(journal.folder, journal.name + layout.SUFFIX))

    def ask(self, route=CHAT, withheld=0, **order):
        body, client = json.dumps(order).encode(), socket.create_connection(("127.0.0.1", self._port))
        head = (
            f"POST {route} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {len(body) + withheld}\r\n\r\n"
        )
        client.sendall(head.encode() + body)
        self.clients.append(client)
        return client

    def answer(self, route=CHAT, **order):
        return self.ask(route, **order).makefile("rb").read()

    def look(self, seconds=0.0, meanwhile=lambda: None):
        end = time.monotonic() + seconds
        while True:
            meanwhile()
            time.sleep(0.05)
            self.count.look(time.monotonic_ns())
            if time.monotonic() >= end:
                return self.file.read(1).outcomes


@pytest.fixture
def bench(a_job, monkeypatch):
    recorder = a_job().frontend.recorder
    monkeypatch.setattr(REQUESTS, "recorder", recorder)
    monkeypatch.setattr(hand_overs, "engine_count", lambda: 1)
    engine, server_type = type("OutputProcessor", (Engine,), {})(), type("Server", (uvicorn.Server,), {})
    outcomes.watch_output_processor(SimpleNamespace(OutputProcessor=type(engine)))
    outcomes.watch_http_server(SimpleNamespace(Server=server_type))
    server = server_type(uvicorn.Config(engine, lifespan="off", log_config=None, interface="asgi3"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        until(lambda: server.started)
        bench = Bench(recorder, engine, listener.getsockname()[1])
        bench.look()
        yield bench
        engine.release.set()
        for client in bench.clients:
            client.close()
        server.should_exit = True
        thread.join()
    assert REQUESTS.failure is None


def gist(found):
    return [(request.kind.value, request.stage.value, request.given_up is not None) for request in found.unanswered]


def test_answers_pass_unchanged_and_only_those_to_clients_count(bench):
    assert bench.answer("/health").startswith(b"HTTP/1.1 200")
    assert bench.answer(status=400).startswith(b"HTTP/1.1 400")
    assert bench.answer(status=500).startswith(b"HTTP/1.1 500")
    assert bench.answer(f"{CHAT}?{layout.CANARY_QUERY}").startswith(b"HTTP/1.1 200")
    assert bench.look().answered_arrival == 0

    sent = time.monotonic()
    assert bench.answer(f"/prefix{CHAT}", bytes=3).endswith(b"3\r\nxxx\r\n1\r\ny\r\n0\r\n\r\n")

    assert sent < bench.look().answered_arrival < time.monotonic()
    assert not bench.count.edge.open


def test_a_slow_upload_a_slow_reader_and_a_health_check_are_no_demand(bench):
    uploader = bench.ask(withheld=100)
    reader = bench.ask(bytes=32 << 20)
    bench.ask("/health", waits=True)
    until(lambda: [exchange.awaits_client for exchange in bench.count.edge.open.copy()] == [True, True])
    assert gist(bench.look(1.3)) == []
    assert len(bench.count.edge.open) == 2

    uploader.close()
    reader.close()
    assert gist(bench.look(0.2)) == []


def test_a_request_that_was_given_up_stays_until_one_like_it_is_answered(bench):
    client = bench.ask(waits=True, stream=True)
    assert gist(bench.look(1.2)) == [("ordinary", "preparing", False)]
    client.close()
    assert gist(bench.look(0.1)) == [("ordinary", "preparing", True)]

    bench.answer()
    bench.answer("/v1/completions", stream=True)
    assert gist(bench.look()) == [("ordinary", "preparing", True)]
    bench.answer(stream=True)
    assert gist(bench.look()) == []


def test_tokens_are_progress_for_their_request_and_for_those_behind_it(bench):
    for name in ("ahead", "runs", "behind"):
        bench.ask(id=name, waits=True)
        until(lambda name=name: name in bench.engine.request_states)
    tokens = bench.engine.request_states["runs"].detokenizer.token_ids

    found = bench.look(1.5, lambda: tokens.append(1))

    assert gist(found) == [("ordinary", "in_engine", False)]
    assert found.unanswered[0].arrived < found.moving_arrival


def test_tokens_that_their_task_does_not_take_are_no_progress(bench):
    bench.ask(id="stream", waits=True)
    state = until(lambda: bench.engine.request_states.get("stream"))
    state.queue = SimpleNamespace(output=object())

    assert gist(bench.look(1.6, lambda: state.detokenizer.token_ids.append(1))) == [("ordinary", "answering", False)]


def test_kinds_come_from_keys_and_no_text_is_recorded(bench):
    secret = 'SECRET "image_url": {"structured_outputs": {'
    orders = [
        {"prompt": secret, "response_format": {"type": "text"}, "structured_outputs": None, "tool_choice": "auto"},
        {"tools": [{"function": {"strict": True}}]},
        {"messages": [{"content": [{"image_url": {"url": "SECRET"}}]}], "structured_outputs": {"regex": "SECRET"}},
        {"kv_transfer_params": {"remote_host": "SECRET"}},
        {"prompt": "SECRET" * 100_000},
    ]
    for order in orders:
        bench.ask(f"/SECRET{CHAT}", waits=True, **order)
        bench.look()

    assert [kind for kind, *_ in gist(bench.look(1.2))] == ["ordinary", "grammar", "media", "remote_kv", "large"]
    all_stacks.note_tasks(bench.count.recorder.journal, 1, bench.count.loop)
    assert b"SECRET" not in bench.file.path.read_bytes()
    [waiting] = (task for task in bench.file.stacks("tasks")[1] if task.name == "_answer")
    assert ([frame.function for frame in waiting.stack], waiting.count) == (["sleep", "_generate", "_answer"], 5)


def test_a_blocked_pool_shows_when_its_clients_have_left_and_not_after_its_release(bench):
    clients = [bench.ask(tokenize=True) for _ in range(3)]
    bench.look(1.2)
    for client in clients:
        client.close()

    assert bench.look(1.2).blocked_pool.thread == "tokenizer_0"
    all_stacks.note_threads(bench.count.recorder.journal, 1)
    assert "tokenizer_0" in [thread.name for thread in bench.file.stacks("threads")[1]]
    bench.engine.release.set()
    assert bench.look(0.1).blocked_pool is None


@pytest.mark.parametrize(("threads", "is_blocked"), [(3, True), (4, False)])
def test_a_pool_without_a_queue_is_blocked_only_if_it_has_no_thread_left(bench, threads, is_blocked):
    bench.engine.pool = concurrent.futures.ThreadPoolExecutor(threads)
    for _ in range(3):
        bench.ask(tokenize=True)

    until(lambda: bench.look() and len(bench.count.pools._jobs) == 3)

    assert (bench.look(1.1).blocked_pool is not None) == is_blocked


def test_requests_may_wait_through_a_pause_that_only_the_api_server_knows_of(bench):
    bench.engine.state = SimpleNamespace(engine_client=SimpleNamespace(_paused=True))
    bench.ask(waits=True)

    assert gist(bench.look(1.3)) == []


@pytest.mark.swallows("no longer recording")
def test_an_error_of_the_probe_leaves_the_answer_whole(bench, monkeypatch):
    monkeypatch.setattr(REQUESTS, "failure", None)
    monkeypatch.setattr(bench.count.edge, "answered", SimpleNamespace())

    assert bench.answer().endswith(b"y\r\n0\r\n\r\n")

    until(lambda: REQUESTS.failure)
    assert bench.answer().endswith(b"y\r\n0\r\n\r\n")
    assert bench.file.read(1).outcomes is None
    REQUESTS.failure = None


WAY = Way(layout.RequestKind.ORDINARY)


def gives_up(book, arrived, seconds):
    times = (int(moment * SECOND) for moment in (arrived, arrived, arrived + seconds))
    book.give_up(Unanswered(WAY, layout.Stage.PREPARING, *times))


def test_the_ledger_keeps_a_small_sample_of_a_flood_with_both_its_ends():
    book = Ledger()
    for number in range(1000):
        gives_up(book, 100 + number / 10, 1)

    arrivals = [request.arrived / SECOND for request in book.unanswered([], 201 * SECOND)]

    assert (len(arrivals), arrivals[0], arrivals[-1]) == (12, 100, pytest.approx(199.9))
    assert book.unanswered([], 201 * SECOND + ledger.MEMORY_NS) == []


def test_answers_do_not_clear_a_request_that_others_had_overtaken():
    book = Ledger()
    book.answer(WAY, 105 * SECOND)
    gives_up(book, 100, 10)
    book.answer(WAY, 111 * SECOND)

    assert [request.is_overtaken for request in book.unanswered([], 112 * SECOND)] == [True]
    assert book.unanswered([], 171 * SECOND) == []
