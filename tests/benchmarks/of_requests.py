"""What counting outcomes adds to a request in the API server."""

import asyncio
import json
import statistics
import time
from types import SimpleNamespace

from stallscope_probe.hooks.vllm import outcomes
from stallscope_probe.journal.writer import Journal
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import REQUESTS
from tests.benchmarks.rows import Row

ROUNDS, REQUESTS_PER_LOOK, CHUNKS = 300, 250, 100
SCOPE = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "query_string": b""}
BODY = {"type": "http.request", "body": json.dumps({"prompt": "word " * 2000}).encode(), "more_body": False}


def _app(chunks):
    """It does nothing but what the probe sees, with an output processor of its own."""

    class OutputProcessor:
        def add_request(self, request):
            pass

    processor, request = OutputProcessor(), SimpleNamespace(request_id="id")

    async def app(scope, receive, send):
        await receive()
        processor.add_request(request)
        await send({"type": "http.response.start", "status": 200})
        for _ in range(chunks):
            await send({"type": "http.response.body", "body": b"token", "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    return app, OutputProcessor


async def _receive():
    return BODY


async def _send(message):
    pass


async def _microseconds(app, look):
    began = time.thread_time()
    for _ in range(REQUESTS_PER_LOOK):
        await app(SCOPE, _receive, _send)
    look(time.monotonic_ns())
    return 1e6 * (time.thread_time() - began) / REQUESTS_PER_LOOK


async def _added(recorder, chunks):
    """With the helper thread's share, at 1,000 requests a second."""
    (bare, _), (inner, processor_type) = _app(chunks), _app(chunks)
    outcomes.watch_output_processor(SimpleNamespace(OutputProcessor=processor_type))
    outcomes._Process.count = count = outcomes.OutcomeCount(recorder, asyncio.get_running_loop(), inner)
    counted = count.edge.around(inner)
    added = [await _microseconds(counted, count.look) - await _microseconds(bare, int) for _ in range(ROUNDS)]
    assert count._answered_arrival, "nothing was counted"
    return statistics.median(added)


def request(folder):
    REQUESTS.connect(recorder := Recorder(Journal(str(folder))))
    whole, streamed = (asyncio.run(_added(recorder, chunks)) for chunks in (0, CHUNKS))
    REQUESTS.connect(None)
    yield Row("CPU time added to a request in the API server", f"{whole:.1f} µs", "20 µs", whole < 20)
    yield Row("the same for each further chunk of a stream", f"{(streamed - whole) / CHUNKS:.2f} µs")
