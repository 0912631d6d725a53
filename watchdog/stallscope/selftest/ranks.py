"""Starts the two ranks, talks to them, and ends them."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_LOG_LINES = 25
_EXIT_SECONDS = 3


class RanksFailed(Exception):
    pass


class Ranks(contextlib.ExitStack):
    def __init__(self, folder: Path, journals: Path, through: str) -> None:
        super().__init__()
        environment = {name: value for name, value in os.environ.items() if not _would_disturb(name)}
        environment |= {"STALLSCOPE_DIR": str(journals), "OMP_NUM_THREADS": "1", "VLLM_NO_USAGE_STATS": "1"}
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
        self._logs = [folder / f"{through}-rank{rank}.log" for rank in range(2)]
        self._processes: list[subprocess.Popen[bytes]] = []
        self.callback(self._end)
        for rank, log in enumerate(self._logs):
            arguments = [str(rank), f"file://{folder}/{through}-store", through]
            with open(log, "wb") as errors:
                process = subprocess.Popen(
                    [sys.executable, "-m", "stallscope.selftest.rank", *arguments],
                    env=environment,
                    cwd=folder,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    bufsize=0,
                    start_new_session=True,
                )
            self._processes.append(process)

    def tell(self, command: str) -> None:
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError):  # `answer` says that it has ended
                assert process.stdin
                process.stdin.write(f"{command}\n".encode())

    def answer(self, deadline: float) -> Any:
        """Returns rank0's answer, once both ranks have answered."""
        pending, answers = {process.stdout: rank for rank, process in enumerate(self._processes) if process.stdout}, {}
        while pending:
            if not (ready := select.select(list(pending), [], [], max(0.0, deadline - time.monotonic()))[0]):
                raise RanksFailed(f"rank{min(pending.values())} did not answer in time")
            rank = pending.pop(ready[0])
            if not (line := ready[0].readline()):
                raise RanksFailed(f"rank{rank} exited")
            answers[rank] = json.loads(line)
        return answers[0]

    def logs(self) -> str:
        tails = (log.read_text(errors="replace").splitlines()[-_LOG_LINES:] for log in self._logs)
        return "\n".join(f"rank{rank}: {line}" for rank, tail in enumerate(tails) for line in tail)

    def _end(self) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):  # a process in a broken driver may never end
                process.communicate(timeout=_EXIT_SECONDS)


def _would_disturb(variable: str) -> bool:
    """A server's settings would give these ranks its name, its launch or its ports."""
    is_ours = variable.startswith("STALLSCOPE_") and variable not in ("STALLSCOPE_PROBE", "STALLSCOPE_DEVICE_MARKS")
    return is_ours or variable in ("VLLM_PORT", "VLLM_DP_RANK", "VLLM_DP_SIZE", "RANK", "WORLD_SIZE")
