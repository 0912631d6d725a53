"""What NCCL's own monitor says. It does not count graph replays, so its `OK` clears nobody."""

import os
import socket
import time

from stallscope.evidence.errors import SourceFailed

_DEADLINE_SECONDS = 2.0
_MAX_BYTES = 1 << 16


def status() -> str:
    """In text, which every NCCL since 2.24 gives."""
    address = os.environ.get("NCCL_RAS_ADDR") or "localhost:28028"
    host, _, port = address.rpartition(":")
    deadline, reply = time.monotonic() + _DEADLINE_SECONDS, b""
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _DEADLINE_SECONDS) as connection:
            connection.sendall(b"VERBOSE STATUS\n")
            while len(reply) < _MAX_BYTES:
                connection.settimeout(max(0.001, deadline - time.monotonic()))
                if not (chunk := connection.recv(_MAX_BYTES - len(reply))):
                    break
                reply += chunk
    except TimeoutError:
        raise SourceFailed(f"NCCL RAS did not answer within {_DEADLINE_SECONDS:g} s") from None
    except (OSError, ValueError, OverflowError):
        advice = "it needs NCCL 2.24, and the sidecar in vLLM's network namespace or NCCL_RAS_ADDR set for both"
        raise SourceFailed(f"NCCL RAS does not listen on {address}; {advice}") from None
    return reply.decode(errors="replace")
