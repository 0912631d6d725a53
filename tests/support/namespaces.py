"""Linux namespaces, which stand in for nodes and containers."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.processes import Job, Sidecar, until

NEEDS_ROOT = pytest.mark.skipif(
    os.geteuid() != 0 or subprocess.run(["unshare", "--net", "--mount", "true"], check=False).returncode != 0,
    reason="namespaces and other UIDs need root",
)


class Namespace(Job):
    """Held open by a process that only sleeps."""

    def __init__(self, log, *flags):
        super().__init__(["unshare", "--fork", *flags, "sleep", "infinity"], log)
        [holder] = until(
            lambda: [each for each in psutil.Process(self.process.pid).children() if each.name() == "sleep"]
        )
        self.pid = holder.pid
        kinds = [flag for flag in flags if flag in ("--net", "--pid", "--mount", "--time")]
        self.enter = ["nsenter", f"--target={self.pid}", *kinds]

    def run(self, command):
        subprocess.run([*self.enter, "sh", "-ec", command], check=True)


class SidecarOnNode(Sidecar):
    """Asked from a thread that has joined its network namespace."""

    def __init__(self, node, *args, **kwargs):
        def join():
            with Path(f"/proc/{node.pid}/ns/net").open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

        self._inside = ThreadPoolExecutor(1, initializer=join)
        super().__init__(*args, around=node.enter, **kwargs)

    def get(self, path, **kwargs):
        return self._inside.submit(super().get, path, **kwargs).result()
