"""Being a command's parent, and perhaps PID 1, so that the command runs as it would with no parent in between."""

import contextlib
import os
import select
import signal
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

_OUR_OWN = (
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGXCPU),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS),
    *(signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT),  # job control acts on the whole group
)
_PASSED_ON = signal.valid_signals().difference(_OUR_OWN)

# Linux's __WNOTHREAD. Orphans are given to the main thread, while py-spy belongs to the thread that waits for it.
_OF_THIS_THREAD = 0x20000000

_REPORT = struct.Struct("=Bd")
_LISTENER = f"""
import os, signal, struct, threading, time
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0))).start()
os.write(1, struct.pack({_REPORT.format!r}, 0, 0))
while True:
    os.write(1, struct.pack({_REPORT.format!r}, signal.sigwait({sorted(map(int, _PASSED_ON))}), time.monotonic()))
"""
_LISTENER_START_SECONDS = 2.0
_LISTENER_SECONDS = 0.2
_SAME_SIGNAL_SECONDS = 1.0


class Child:
    """Make it on the main thread, before any other thread starts. It raises OSError if the command cannot start."""

    def __init__(self, command: list[str], environment: Mapping[str, str]) -> None:
        # Blocked in every thread, so that only `_pass_on_signals` gets them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
        # While SIGCHLD is ignored, the kernel throws exit statuses away.
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

        def restore() -> None:
            signal.signal(signal.SIGCHLD, on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        self._process = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=restore)  # noqa: PLW1509
        self._listener = _GroupListener()
        threading.Thread(target=self._pass_on_signals, name="signals", daemon=True).start()

    def wait(self) -> int:
        """Its exit status, or minus its signal. It is not reaped, so a late signal cannot reach another process."""
        while True:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | _OF_THIS_THREAD)
            assert ended is not None
            if ended.si_pid == self._process.pid:
                return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
            os.waitpid(ended.si_pid, 0)

    def _pass_on_signals(self) -> None:
        while True:
            # Not sigtimedwait: after a SIGSTOP that outlasts its timeout, CPython returns a signal that nobody sent.
            number = signal.sigwaitinfo(_PASSED_ON).si_signo
            with contextlib.suppress(OSError):
                # A second SIGINT would cut vLLM's shutdown short.
                if not (self._listener.also_got(number) and os.getpgid(self._process.pid) == os.getpgrp()):
                    os.kill(self._process.pid, number)


class _GroupListener:
    """An idle process in our process group. If it gets a signal too, then the signal went to the whole group.

    It inherits our blocked signals, and ends when we do. Its command line does not name us, so `pkill` passes it by.
    """

    def __init__(self) -> None:
        self._got: dict[int, list[float]] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._has_started = False
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                ["/proc/self/exe", "-I", "-S", "-c", _LISTENER],
                executable=sys.executable,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )

    def also_got(self, number: int) -> bool:
        now = time.monotonic()
        self._got[number] = [at for at in self._got.get(number, ()) if now - at < _SAME_SIGNAL_SECONDS]
        while not self._got[number] and (report := self._next_report()):
            if report[0] and now - report[1] < _SAME_SIGNAL_SECONDS:
                self._got.setdefault(report[0], []).append(report[1])
        return bool(self._got[number] and self._got[number].pop())

    def _next_report(self) -> tuple[int, float] | None:
        reports = self._process and self._process.stdout
        patience = _LISTENER_SECONDS if self._has_started else _LISTENER_START_SECONDS
        self._has_started = True
        if not reports or not select.select([reports], [], [], patience)[0]:
            return None
        data = os.read(reports.fileno(), _REPORT.size)
        return _REPORT.unpack(data) if data else None
