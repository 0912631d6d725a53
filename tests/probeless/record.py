"""Records the logs in tests/samples/live: `scripts/on-loopback python -m tests.probeless.record [NAME...]`.

Each recording is the log of one real vLLM, which suffers some of the scorecard's faults in turn. Beside it stands what
the sidecar said, and from which line on.
"""

import contextlib
import fcntl
import gzip
import json
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.scorecard import faults
from tests.support.processes import ROOT
from tests.vllm import environments
from tests.vllm.servers import DP, LOST_KV, TP, TP_ASYNC, Server

TARGET = ROOT / "tests" / "samples" / "live"
# vLLM's own intervals are shortened, so that a few seconds of a fault show what minutes would.
QUICK = {"VLLM_LOG_STATS_INTERVAL": "1", "VLLM_RINGBUFFER_WARNING_INTERVAL": "4"}
IMPATIENT = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "9"}
CLEARING = ("sigstop", "file_lock", "admit_nothing", "block_loop", "stop_server", "block_input", "block_output")
# The flags, the faults in order, and the signal that then stops the server.
RECORDINGS = {
    "faults-that-clear": (faults.BLOCKABLE, (*CLEARING, "dead_compiler"), signal.SIGTERM),
    "skip_all_reduce": (TP, ("skip_all_reduce",), None),
    "raise": (TP_ASYNC, ("raise",), None),
    "sigkill": (TP_ASYNC, ("sigkill",), None),
    "wrong_size": (TP, ("wrong_size",), None),
    "no_rendezvous": (TP, ("no_rendezvous",), None),
    "scheduler": ([*faults.CHUNKED, *LOST_KV], ("thrash", "lose_kv"), signal.SIGINT),
    "data-parallel": (DP, ("stop_coordinator", "skip_dummy_step"), None),
}


def anonymous(text, folder):
    text = re.sub(rf"{re.escape(str(environments.CACHE))}/[^/\s]+/lib/", "/usr/local/lib/", text)
    places = {environments.CACHE: "/opt", folder: "/run/job", ROOT: "/app", sys.base_prefix + "/lib": "/usr/lib"}
    for place, stand_in in places.items():
        text = text.replace(str(place), stand_in)
    return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "node-a", text)


def record(name, folder):
    flags, names, stop = RECORDINGS[name]
    timeline, chance = [], random.Random(0)
    is_start = names == ("no_rendezvous",)
    variables = QUICK | ({} if stop else IMPATIENT)
    (folder / "lock").touch()
    if is_start:
        (folder / "order").write_text(json.dumps({"fault": names[0], "rank": 1, "after": 0}))
    model = "moe" if flags is DP else "llama"
    with Server(folder, flags, model, variables=variables, faults=True, waits=not is_start) as server:

        def lines():
            return server.log.count("\n")

        try:
            for fault in names:
                rank = faults.FAULTS[fault].ranks[-1]
                with open(folder / "lock") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    before = lines()
                    faults.strike(server, fault, rank, chance)
                    finding = server.first_finding(40)
                    told = {"fault": fault, "verdict": finding["verdict"], "culprits": finding["culprits"]}
                    timeline.append({**told, "after_line": before, "found_at_line": lines()})
                    if faults.FAULTS[fault].clears:
                        time.sleep(1)
                    else:
                        with contextlib.suppress(subprocess.TimeoutExpired):
                            server.process.wait(16)
                    timeline[-1]["until_line"] = lines()
                if faults.FAULTS[fault].clears:
                    faults.recover(server, fault, rank)
                    server.status_becomes("healthy", 30)
                    server.cancel()
            if stop:
                server.complete()
                time.sleep(2.5)
                timeline.append({"stop": stop.name, "after_line": lines()})
                server.stop_group(stop) if stop == signal.SIGINT else server.stop(stop)
        finally:
            (TARGET / f"{name}.log.gz").write_bytes(gzip.compress(anonymous(server.log, folder).encode(), mtime=0))
            (TARGET / f"{name}.json").write_text(json.dumps(timeline, indent=1) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or RECORDINGS:
        with tempfile.TemporaryDirectory() as folder:
            record(name, Path(folder))
