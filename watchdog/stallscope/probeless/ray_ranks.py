"""Which rank or replica each of Ray's actors is. Their titles do not say, and their PIDs come in any order."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from stallscope.probeless import connections
from stallscope.probeless.observations import Who
from stallscope.vllm import log_lines, processes

_LOG_BYTES = 1 << 20


def identify(actors: Sequence[tuple[psutil.Process, Who]]) -> Mapping[int, Who]:
    """By PID. A worker's rank is in its own log, and an engine's replica follows from the workers that it drives."""
    workers = [actor for actor, who in actors if processes.is_worker(who.title)]
    ranks = {worker.pid: rank for worker in workers if (rank := _logged_rank(worker.pid)) is not None}
    found = {actor.pid: who._replace(rank=ranks.get(actor.pid)) for actor, who in actors}
    driven = {
        actor.pid: [worker.pid for worker in connections.connected(workers, [actor]) if worker.pid in ranks]
        for actor, who in actors
        if processes.is_engine(who.title)
    }
    # Replicas in lockstep number their ranks throughout. Independent ones each begin at 0.
    is_numbered_throughout = len(set(ranks.values())) == len(ranks)
    first = {engine: min((ranks[pid] for pid in own), default=math.inf) for engine, own in driven.items()}
    for position, engine in enumerate(sorted(driven, key=lambda engine: (first[engine], engine))):
        own = driven[engine]
        replica = int(first[engine]) // len(own) if own and is_numbered_throughout else position
        found[engine] = Who(title := processes.engine_title(replica), engine)
        if not is_numbered_throughout:
            found.update({pid: Who(processes.worker_title(title, str(ranks[pid])), pid) for pid in own})
    return found


def _logged_rank(pid: int) -> int | None:
    """Ray sends each actor's output to a file. A pipe is left alone, since reading it would take its content away."""
    with contextlib.suppress(OSError):
        if (output := Path(f"/proc/{pid}/fd/1")).is_file():
            with output.open(errors="replace") as file:
                if found := log_lines.OWN_RANK.search(file.read(_LOG_BYTES)):
                    return int(found[1] or found[2])
    return None
