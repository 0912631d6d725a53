"""What a canary makes of answers that are neither a plain yes nor plain silence."""

import contextlib
import socket
import threading
import time

from stallscope.watch import canaries
from tests.support.receivers import Receiver


def test_a_forward_pass_that_failed_confirms_the_stall():
    with Receiver(lambda path: (503, {"reason": "probe_failed"})) as vllm:
        sent = canaries.send(vllm.url, None, 30)

    assert (sent.result, sent.detail) == ("unanswered", "vLLM says probe_failed")


def test_an_answer_that_drips_in_for_ever_is_no_answer():
    def drip(listener):
        with listener.accept()[0] as connection, contextlib.suppress(OSError):
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while True:
                connection.sendall(b" ")
                time.sleep(0.05)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=drip, args=(listener,), daemon=True).start()

        assert canaries.send(f"http://127.0.0.1:{listener.getsockname()[1]}", None, 0.5).result == "unanswered"
