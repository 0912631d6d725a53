"""Clients that a healthy vLLM keeps waiting, or that keep it waiting, for longer than a stall."""

import contextlib
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from tests.vllm.servers import EAGER

# Sixteen tokens a step make a long prompt take a thousand steps, none of which gives a token.
LONG_PROMPT = 16_000
FLAGS = ["--max-model-len", "16384", "--hf-overrides", '{"max_position_embeddings": 16384}']
FLAGS += ["--max-num-batched-tokens", "16", "--kv-cache-memory-bytes", "128M", *EAGER]
SECONDS = 12


def _prompt(chance, tokens):
    return [chance.randrange(3, 256) for _ in range(tokens)]


def _connect(server, **fields):
    """A socket with a small buffer, and the bytes of a request to send through it."""
    body = json.dumps({"model": "tiny", "prompt": "w5 w6", "ignore_eos": True, **fields}).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: vllm\r\nContent-Type: application/json\r\nConnection: close\r\n"
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
    client.settimeout(120)
    client.connect(("127.0.0.1", urlsplit(server.vllm_url).port))
    return client, f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def _read_to_the_end(client):
    with client, client.makefile("rb") as file:
        answer = file.read()
    assert answer.startswith(b"HTTP/1.1 200"), answer[:500]
    return answer


def slow_uploads(server, chance):
    uploads = [_connect(server, max_tokens=4) for _ in range(5)]
    for client, request in uploads:
        client.sendall(request[:-SECONDS])
    for position in range(-SECONDS, 0):
        time.sleep(1)
        for client, request in uploads:
            client.send(bytes([request[position]]))
    for client, _ in uploads:
        _read_to_the_end(client)


def slow_readers(server, chance):
    """Each chunk repeats the request's id, so a long id fills the kernel's buffers and makes the server wait."""
    readers = [_connect(server, max_tokens=300, stream=True, request_id=str(n) * 30_000) for n in range(4)]
    for client, request in readers:
        client.sendall(request)
    time.sleep(SECONDS + 5)
    readers.pop()[0].close()
    for client, _ in readers:
        assert b"[DONE]" in _read_to_the_end(client)


def long_prefills(server, chance):
    """Once with short requests queued behind it, and once for clients that leave before the first token."""
    requests = [server.complete_in_background(_prompt(chance, LONG_PROMPT), tokens=2)]
    requests += [server.complete_in_background(_prompt(chance, 40), tokens=2) for _ in range(4)]
    for request in requests:
        request.text()
    for _ in range(3):
        _give_up(server, _prompt(chance, LONG_PROMPT), 3)


def full_queue(server, chance):
    """Eight seats, patient clients for them, and behind those some that give up while they queue."""
    requests = [server.complete_in_background(tokens=chance.randint(150, 300)) for _ in range(64)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda seconds: _give_up(server, "w5", seconds), (1, 3, 6, 7, 8)))
    for request in requests:
        request.text()


def early_leavers(server, chance):
    """For a while no client at all stays for its answer."""
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        _give_up(server, _prompt(chance, chance.choice((3, 1000))), chance.choice((0, 0.05, 0.3, 0.6, 1.5)))


def _give_up(server, prompt, seconds):
    with contextlib.closing(server.complete_in_background(prompt, tokens=300).connection):
        time.sleep(seconds)


ALL = (slow_uploads, slow_readers, long_prefills, full_queue, early_leavers)
