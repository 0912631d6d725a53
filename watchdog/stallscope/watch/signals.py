"""Which processes a kill may reach, and how it is sent."""

import contextlib
import os
import signal
from collections.abc import Collection, Iterable, Sequence

import psutil

from stallscope.model.snapshot import Deployment, Process
from stallscope.sources.journal import JournalFile
from stallscope_probe.from_sidecar import EXIT_SIGNAL


def obstacle(files: Iterable[JournalFile]) -> str | None:
    """Why this sidecar cannot signal the processes that hold these journals, or None if it can."""
    for pid in (file.holder() for file in files):
        if pid == 0:
            return "its processes are in another PID namespace"
        try:
            if pid:
                os.kill(pid, 0)
        except PermissionError:
            return "the sidecar is not allowed to signal its processes"
        except ProcessLookupError:
            continue
    return None


def front_ends_of(hung: Sequence[Process], deployment: Deployment, neighbours: Sequence[Deployment]) -> list[Process]:
    """A front end shares no group or queue, and its launch id may be inherited, so the kernel's process tree decides.

    It is killed if it started a hung process and no engine or worker of another deployment. So are the API servers that
    it started.
    """
    above_hung = _ancestors(hung)
    above_others = _ancestors([p for other in neighbours if other.run != deployment.run for p in other.core])
    fronts = [p for p in deployment.local if p.pid and not (p.is_worker or p.is_engine or p.pid in above_others)]
    parents = {process.pid for process in fronts if process.pid in above_hung}
    return [process for process in fronts if process.pid in parents or not parents.isdisjoint(_ancestors([process]))]


def _ancestors(processes: Iterable[Process]) -> set[int]:
    found: set[int] = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found.update(parent.pid for parent in (psutil.Process(process.pid).parents() if process.pid else ()))
    return found


def kill(files: Collection[JournalFile]) -> None:
    """All are marked before any is killed, since the first death may take the others with it."""
    reachable = [file for file in files if not obstacle([file])]
    for file in reachable:
        file.mark_kill()
    for file in sorted(reachable, key=lambda file: file.holder() == 1):  # PID 1 takes this sidecar with it
        with contextlib.suppress(OSError):  # whoever survives is reported
            _kill_holder(file)


def _kill_holder(file: JournalFile) -> None:
    """The lock is asked again once the process is pinned, so that a PID that was reused is never hit."""
    if not (pid := file.holder()):
        return
    if pid == 1:  # the kernel would drop a SIGKILL, so the probe has set up a signal that it exits on
        os.kill(pid, EXIT_SIGNAL)
        os.kill(pid, signal.SIGCONT)
        return
    with contextlib.ExitStack() as stack:
        try:
            pinned = os.pidfd_open(pid)
            stack.callback(os.close, pinned)
            if file.holder() == pid:
                signal.pidfd_send_signal(pinned, signal.SIGKILL)
        except (AttributeError, OSError):  # this Python, kernel or seccomp profile has no pidfd
            if file.holder() == pid:
                os.kill(pid, signal.SIGKILL)
