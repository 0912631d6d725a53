"""Starts real vLLM with some of its functions blocked, and holds each block against what the sidecar says."""

import json
import re
import time
from typing import NamedTuple

from tests.vllm import environments
from tests.vllm.servers import START_SECONDS, Server

HANG_SECONDS = 3
SERVES = "Application startup complete"
# A block that gives no finding is released after this long without anything else happening.
_PATIENCE_SECONDS = 30


class Trial(NamedTuple):
    place: object
    finding: dict | None
    """The finding of the hung deployment that names the blocked process. None if there was none."""
    has_frame: bool = False
    """The blocked function is in the stack of that finding's culprit."""


class BlockedStart:
    """A place has `process`, `file`, `function`, `line` and `is_frame`, as those of tests/vllm/places.py."""

    def __init__(self, folder, flags, places, variables=None):
        self._folder, self._places = folder / "blocks", places
        info = self._folder / "start_blocks-0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: start_blocks\nVersion: 0\n")
        (info / "entry_points.txt").write_text("[vllm.general_plugins]\nstart_blocks = start_blocks:install\n")
        (self._folder / "places").write_text(json.dumps([place[:4] for place in places]))
        path = f"{environments.HERE / 'plugins'}:{self._folder}"
        variables = {**(variables or {}), "START_BLOCKS_FOLDER": self._folder, "PYTHONPATH": path}
        self.server = Server(folder, flags, variables=variables, waits=False, hang_seconds=HANG_SECONDS)
        self.false_findings = []

    def trials(self):
        """One for each block that holds up the start. A block in a background thread may not."""
        began = changed = time.time()
        while SERVES not in self.server.log:
            assert self.server.process.poll() is None, self.server.log[-8000:]
            strikes, diagnosis = self._strikes(), self.server.diagnose()
            # While a main thread is blocked, nothing shows whether a background thread's block matters.
            strikes = {number: strike for number, strike in strikes.items() if strike["is_main_thread"]} or strikes
            changed = max([changed, *(strike["at"] for strike in strikes.values())])
            assert strikes or time.time() - max(began, changed) < START_SECONDS, self.server.log[-8000:]
            if diagnosis["findings"] and not strikes and time.time() - changed > HANG_SECONDS:
                self.false_findings.append(diagnosis["findings"][0]["summary"])
            waited = time.time() - changed
            for number, strike in strikes.items():
                trial = self._judge(self._places[number], strike, diagnosis)
                if waited > HANG_SECONDS and (trial.has_frame or waited > (10 if trial.finding else _PATIENCE_SECONDS)):
                    (self._folder / f"released-{number}").touch()
                    changed = time.time()
                    yield trial
            time.sleep(0.2)

    def release_all(self):
        for number in range(len(self._places)):
            (self._folder / f"released-{number}").touch()

    def _strikes(self):
        files = {int(file.name.removeprefix("struck-")): file for file in self._folder.glob("struck-*")}
        return {
            number: {**json.loads(file.read_text()), "at": file.stat().st_mtime}
            for number, file in files.items()
            if not (self._folder / f"released-{number}").exists()
        }

    @staticmethod
    def _judge(place, strike, diagnosis):
        """A process that has no journal yet is named by its PID, as the child of the culprit."""
        for finding in diagnosis["findings"] if diagnosis["status"] == "hung" else ():
            is_child = re.search(rf"child process(es)? [\d, and]*\b{strike['pid']}\b", finding["summary"])
            for process in diagnosis["processes"]:
                if process["name"] in finding["culprits"] and (is_child or process["pid"] == strike["pid"]):
                    threads = (frame for thread in process.get("threads") or () for frame in thread["stack"])
                    return Trial(place, finding, any(map(place.is_frame, [*(process["stack"] or ()), *threads])))
        return Trial(place, None)
