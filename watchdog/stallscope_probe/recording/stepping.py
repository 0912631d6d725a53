"""The wrappers for the parts of a step: a worker's call, a forward pass, and a graph's replay."""

import threading
from collections.abc import Callable
from typing import Any

from stallscope_probe.recording import compiled
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import DEVICE, OPERATIONS, STEPS, Decorator, Function, threads

Begin = Callable[[Recorder, tuple[Any, ...], dict[str, Any]], None]

REPLAYS = "_stallscope_replays"
"""The attribute in which a graph keeps what it does to each group."""


def working(begin: Begin | None, on_error: Callable[[Exception], None]) -> Decorator:
    """For a call during which the worker is busy, and whose exception is the worker's failure."""

    def decorate(original: Function) -> Function:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            recorder = STEPS.recorder
            if recorder is None:
                return original(*args, **kwargs)
            threads.current.foreground = True  # V0's async engine and Ray run steps off the main thread
            try:
                recorder.thread = threading.get_ident()
                begin(recorder, args, kwargs) if begin else recorder.touch()
            except Exception as error:
                STEPS.fail(error)
            outer = recorder.begin_work()
            try:
                result = original(*args, **kwargs)
            except Exception as error:
                on_error(error)
                raise
            finally:
                recorder.end_work(outer)
            if DEVICE.recorder is not None:
                recorder.mark_device()
            return result

        return compiled.fastest("working", hooked, original, STEPS, action=begin, on_error=on_error)

    return decorate


def counting_passes(*, draft: bool) -> Decorator:
    """For the function that gives a forward pass its context."""

    def decorate(original: Function) -> Function:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if (recorder := STEPS.recorder) is not None:
                try:
                    recorder.forward_pass(draft=draft)
                except Exception as error:
                    STEPS.fail(error)
            return _MarkedPass(original(*args, **kwargs))

        return compiled.fastest("counting_passes", hooked, original, STEPS, draft=draft)

    return decorate


class _MarkedPass:
    """A forward context with a device mark at its end, which comes before the step's first wait for the GPU."""

    __slots__ = ("_context",)

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> Any:
        entered = self._context.__enter__()
        threads.current.in_forward_pass = True
        return entered

    def __exit__(self, *error: Any) -> Any:
        thread = threads.current
        thread.in_forward_pass = False
        if (recorder := DEVICE.recorder) is not None and thread.foreground and error[0] is None:
            recorder.mark_device()
        return self._context.__exit__(*error)


def replaying(original: Function) -> Function:
    def hooked(graph: Any, *args: Any, **kwargs: Any) -> Any:
        # The launch goes first, so that the GPU is at work while we write. Unlike gloo, it aborts no process.
        result = original(graph, *args, **kwargs)
        recorder, thread = OPERATIONS.recorder, threads.current
        if recorder is not None and not thread.in_operation:
            try:
                for replay in getattr(graph, REPLAYS, ()):
                    recorder.replay(replay, foreground=thread.foreground)
            except Exception as error:
                OPERATIONS.fail(error)
        # A forward pass may be a hundred small graphs, and gets one mark at its end.
        if (recorder := DEVICE.recorder) is not None and thread.foreground and not thread.in_forward_pass:
            recorder.mark_device()
        return result

    return compiled.fastest("replaying", hooked, original, OPERATIONS, attribute=REPLAYS)
