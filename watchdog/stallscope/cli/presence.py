"""How a sidecar and STALLSCOPE_AUTOSTART get along: one shows that it is there, and one that was started ends."""

import contextlib
import fcntl
import logging
import os
import signal
import threading
import time
from pathlib import Path

from stallscope.watch.sidecar import Sidecar

log = logging.getLogger("stallscope")

_LOOK_SECONDS = 1.0
# Longer than a kill takes to finish, and than most supervisors take to start vLLM again.
_LINGER_SECONDS = 20.0


def show(journals: Path) -> None:
    """Holds the folder's lock, so that no probe starts another sidecar. The folder may be made, or made anew, later."""

    def hold() -> None:
        while True:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, lock := os.open(journals, os.O_RDONLY | os.O_DIRECTORY))
                fcntl.flock(lock, fcntl.LOCK_SH)
                while os.path.samestat(os.fstat(lock), journals.stat()):
                    time.sleep(10 * _LOOK_SECONDS)
            time.sleep(_LOOK_SECONDS)

    threading.Thread(target=hold, name="presence", daemon=True).start()


def step_aside() -> None:
    """It has inherited a rank's pinned cores, and should be the first to go when memory runs out."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def end_after_vllm(sidecar: Sidecar) -> None:
    def wait() -> None:
        last_seen = time.monotonic()
        while time.monotonic() - last_seen < _LINGER_SECONDS:
            time.sleep(_LOOK_SECONDS)
            last_seen = time.monotonic() if sidecar.sees_a_living_process else last_seen
        log.info("The last vLLM has ended, and so does this sidecar.")
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, name="presence", daemon=True).start()
