"""What NCCL's own monitor says. It does not count graph replays, so its `OK` clears nobody.

Every NCCL process on the host listens at the one address, and the kernel picks one for each connection. That may be
another job's, or a frozen rank that never answers. So this asks several times, and checks whose answer it is.
"""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from pydantic import BaseModel, ValidationError

from stallscope.evidence.errors import SourceFailed

DEADLINE_SECONDS = 2.0
PATIENT_SECONDS = 8.0
"""NCCL holds its answer until a frozen peer has been silent for 5 s."""
_ASKS = 8
_MAX_BYTES = 16 << 20
_MAX_TEXT = 1 << 16


class _Rank(BaseModel):
    rank: int
    host: str
    pid: int
    status: dict[str, bool | int] = {}
    collective_counts: dict[str, int] = {}


class _Communicator(BaseModel):
    hash: str
    size: int
    ranks: list[_Rank]
    missing_ranks: list[_Rank] = []


class _Report(BaseModel):
    nccl_version: str
    communicators: list[_Communicator]


def status(pids: Collection[int] = (), seconds: float = DEADLINE_SECONDS) -> str:
    """NCCL's report on the job that has one of `pids`, or on any job if none is given."""
    address = os.environ.get("NCCL_RAS_ADDR") or "localhost:28028"
    host, _, port = address.rpartition(":")
    try:
        return asyncio.run(_first_of_ours(host.strip("[]"), int(port), set(map(_in_own_namespace, pids)), seconds))
    except (OSError, ValueError, OverflowError):
        advice = (
            "it needs NCCL 2.24 or later. Run the sidecar in vLLM's network namespace, or set NCCL_RAS_ADDR for both"
        )
        raise SourceFailed(f"NCCL RAS does not listen on {address}; {advice}") from None


def _in_own_namespace(pid: int) -> int:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith("NSpid:"):
                return int(line.split()[-1])
    return pid


async def _first_of_ours(host: str, port: int, pids: set[int], seconds: float) -> str:
    """Earlier asks stay open beside later ones, since the right process may only be slow."""
    loop, pending, strangers = asyncio.get_running_loop(), set[asyncio.Task[str | None]](), 0
    deadline = loop.time() + seconds
    for left in reversed(range(_ASKS)):
        pending.add(asyncio.create_task(_ask(host, port, pids)))
        while pending and loop.time() < deadline:
            patience = (deadline - loop.time()) / (left + 1)
            done, pending = await asyncio.wait(pending, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            if answer := next(filter(None, [task.result() for task in done]), None):
                return answer
            strangers += len(done)
            if left:
                break
    if strangers == _ASKS:
        raise SourceFailed("NCCL RAS answered only for other jobs; give each job an NCCL_RAS_ADDR of its own")
    raise SourceFailed(f"NCCL RAS did not answer within {seconds:g} s")


async def _ask(host: str, port: int, pids: set[int]) -> str | None:
    reply = await _exchange(host, port, b"SET FORMAT json\nSTATUS\n")
    try:
        report = _Report.model_validate_json(reply.removeprefix(b"OK\n"))
    except ValidationError:  # before NCCL 2.28.7 there is only text, which does not say whose it is
        return (await _exchange(host, port, b"VERBOSE STATUS\n"))[:_MAX_TEXT].decode(errors="replace")
    theirs = {rank.pid for each in report.communicators for rank in (*each.ranks, *each.missing_ranks)}
    return None if pids and pids.isdisjoint(theirs) else _in_words(report)[:_MAX_TEXT]


async def _exchange(host: str, port: int, request: bytes) -> bytes:
    reader, writer = await asyncio.open_connection(host, port)
    with contextlib.closing(writer):
        writer.write(request)
        reply = bytearray()
        with contextlib.suppress(ConnectionResetError):  # it closes without reading what follows an unknown command
            while len(reply) < _MAX_BYTES and (chunk := await reader.read(_MAX_TEXT)):
                reply += chunk
        return bytes(reply)


def _in_words(report: _Report) -> str:
    lines = [f"NCCL version {report.nccl_version}"]
    for each in report.communicators:
        usual = Counter(map(_counts, each.ranks)).most_common(1)[0][0] if each.ranks else "nothing"
        odd = [
            *((rank, ["missing", *_flags(rank)]) for rank in each.missing_ranks),
            *((rank, [*_flags(rank), *([_counts(rank)] if _counts(rank) != usual else ())]) for rank in each.ranks),
        ]
        lines.append(f"Communicator {each.hash}: {len(each.ranks)} of {each.size} ranks answer, and count {usual}")
        lines += (f"  rank {r.rank} (PID {r.pid} on {r.host}): {', '.join(notes)}" for r, notes in odd if notes)
    return "\n".join(lines) + "\n"


def _counts(rank: _Rank) -> str:
    return " and ".join(f"{count} {kind}" for kind, count in rank.collective_counts.items() if count) or "nothing"


def _flags(rank: _Rank) -> list[str]:
    return [name if value is True else f"{name} {value}" for name, value in rank.status.items() if value]
