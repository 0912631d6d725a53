"""Real processes that hold a simulated job's locks, so that the kernel says who lives and real signals end them."""

import contextlib
import os
import signal
import subprocess
import sys

from stallscope.sources.journal import JournalFile
from tests.support.processes import until

# As in vLLM, the front end starts the engine, and the engine its workers.
TREE = """
import os, sys
front, engine, *ranks = sys.argv[1:]
own = front
if os.fork() == 0:
    own = engine
    for rank in ranks:
        if os.fork() == 0:
            own = rank
            break
os.lockf(os.open(own, os.O_RDWR), os.F_LOCK, 0)
os.write(1, b".")
os.read(0, 1)
"""


class LockHolders:
    """For a job with one replica. They end when this does."""

    def __init__(self, job):
        paths = {process: job.folder / f"{process.journal.name}.journal" for process in job.processes}
        for process in job.processes:
            os.lockf(process.journal._fd, os.F_ULOCK, 0)
        command = [sys.executable, "-I", "-S", "-c", TREE, *paths.values()]
        self._root = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._root.stdout.read(len(paths)) == b"." * len(paths)
        self._files = {process: JournalFile(path) for process, path in paths.items()}

    def living(self):
        return [process for process, file in self._files.items() if file.holder()]

    def kill(self, *processes):
        for process in processes:
            if pid := self._files[process].holder():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        until(lambda: not set(processes) & set(self.living()))

    def close(self):
        self._root.communicate()
