"""A container's first process cannot be killed from inside the container, so the probe gives it a way out."""

import os
import sys

import pytest

from stallscope_probe.from_sidecar import EXIT_SIGNAL
from tests.support.miniature import JOINS
from tests.support.namespaces import NEEDS_ROOT
from tests.support.processes import Job

KILLS = """
import os, pathlib
from stallscope.sources.journal import JournalFile
from stallscope.watch import signals
signals.kill([JournalFile(path) for path in pathlib.Path(os.environ["STALLSCOPE_DIR"]).glob("*.journal")])
"""
HOLDS_THE_GIL = f"""{JOINS}
import ctypes, subprocess
subprocess.Popen([sys.executable, "-c", {KILLS!r}])
while True:
    ctypes.PyDLL(None).pause()
"""


@pytest.mark.slow
@NEEDS_ROOT
def test_pid_1_is_ended_from_inside_though_it_holds_the_gil(tmp_path):
    command = ["unshare", "--fork", "--pid", "--mount-proc", sys.executable, "-c", HOLDS_THE_GIL]

    with Job(command, tmp_path / "log", {**os.environ, "STALLSCOPE_DIR": str(tmp_path / "journals")}) as container:
        assert container.wait() == EXIT_SIGNAL, container.log
