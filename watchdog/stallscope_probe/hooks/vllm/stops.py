"""Marks that tell a stop from a crash. vLLM shuts down after both, so each mark says who had died by then."""

import atexit
import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from stallscope_probe import from_sidecar
from stallscope_probe.hooks.vllm import recent_outputs
from stallscope_probe.journal import folder, layout
from stallscope_probe.recording import call_sites
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import NOTES, STOPS, Function
from stallscope_probe.wrapping import before, wrap, wrap_everywhere


class _StopFile:
    fd: int | None = None
    opened_by = 0
    inherited: int | None = None
    """The descriptor that faulthandler still has from before."""


def mark(recorder: Recorder, cause: str, **details: object) -> None:
    if cause not in recorder.marks:
        recorder.marks.add(cause)
        at, journal = time.monotonic_ns(), recorder.journal
        dead = [name for name in folder.dead_journals(journal.folder, journal.name) if len(name) == len(journal.name)]
        journal.set_note(cause, {"at": at, "dead": dead[-layout.MAX_ROLL_CALL :], **details})


def mark_raise(error: BaseException) -> None:
    if recorder := STOPS.recorder:
        with STOPS.guard():
            if not recorder.marks and not call_sites.came_from_a_wait(error):
                recorder.forget_broken_wait()  # an earlier exception broke that wait, and vLLM caught it
            in_wait = recorder.has_broken_wait
            mark(recorder, "raise", error=type(error).__name__[:80], site=call_sites.raise_site(error), in_wait=in_wait)
    if recorder := NOTES.recorder:
        with NOTES.guard():
            recent_outputs.of(recorder).dump()


def failures(original: Function) -> Function:
    """For a function whose exception means that its process has failed."""

    def hooked(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            mark_raise(error)
            raise

    return hooked


def watch_teardowns(module: Any, paths: Iterable[str]) -> None:
    hook = before(STOPS, _mark_teardown)
    for path in paths:
        owner, _, name = path.rpartition(".")
        if not owner:
            wrap_everywhere(module, name, hook)
        elif hasattr(module, owner):
            wrap(getattr(module, owner), name, hook)


def _mark_teardown(recorder: Recorder, *args: Any, **kwargs: Any) -> None:
    mark(recorder, "teardown", marks_signals=isinstance(signal.getsignal(signal.SIGTERM), _Marking))


def watch_late_loop(module: Any, name: str, method: str) -> None:
    wrap(getattr(module, name, None), method, before(STOPS, lambda recorder, *args, **kwargs: watch_process(recorder)))


def watch_process(recorder: Recorder) -> None:
    """Never adds a Python handler where there was none: a process stuck in native code would then ignore SIGTERM."""
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    from_sidecar.let_pid_1_be_ended()
    if threading.current_thread() is not threading.main_thread():
        return
    for number in (signal.SIGTERM, signal.SIGINT):
        handler = signal.getsignal(number)
        if callable(handler) and handler is not signal.default_int_handler and not isinstance(handler, _Marking):
            signal.signal(number, _Marking(handler))
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and _StopFile.fd is None:
        _mark_fatal_sigterm(recorder)


def forget_parent() -> None:
    """After a fork, a SIGTERM to the child must not mark the parent."""
    if _StopFile.fd is not None:
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, _StopFile.fd, inheritable=False)
        os.close(null)
        _StopFile.fd, _StopFile.inherited = None, _StopFile.fd


class _Marking:
    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self._handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        if recorder := STOPS.recorder:
            with STOPS.guard():
                mark(recorder, "signal")
        return self._handler(number, frame)


def _mark_fatal_sigterm(recorder: Recorder) -> None:
    """faulthandler writes from C and then lets the signal end the process, as it would have without us."""
    path = os.path.join(recorder.journal.folder, recorder.journal.name + layout.STOP_SUFFIX)
    with contextlib.suppress(OSError):
        _StopFile.fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        if _StopFile.inherited is not None:
            faulthandler.unregister(signal.SIGTERM)
            if _StopFile.opened_by == os.getpid():  # a forked child may have closed it, and reused its number
                os.close(_StopFile.inherited)
        _StopFile.opened_by = os.getpid()
        faulthandler.register(signal.SIGTERM, _StopFile.fd, all_threads=False, chain=True)
        recorder.journal.add_fact("stop_file")


def _at_exit() -> None:
    uncaught = getattr(sys, "last_value", None)
    if isinstance(uncaught, Exception) and _ended_the_program(uncaught):
        mark_raise(uncaught)
    if recorder := STOPS.recorder:
        with STOPS.guard():
            mark(recorder, "signal" if isinstance(uncaught, KeyboardInterrupt) else "exit")


def _ended_the_program(error: Exception) -> bool:
    """Shells and test runners also leave exceptions in sys.last_value, but theirs were caught below the top frame."""
    top = error.__traceback__
    return top is not None and top.tb_frame.f_back is None and not hasattr(sys, "ps1")
