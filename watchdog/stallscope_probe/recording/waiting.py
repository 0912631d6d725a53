"""The wrapper for a call that blocks and is no operation itself."""

import sys
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from stallscope_probe.journal.layout import WAIT, WAIT_SINCE
from stallscope_probe.recording import call_sites
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import Decorator, Function, Switch, threads

Describe = Callable[[Recorder, tuple[Any, ...], dict[str, Any]], int]


def waiting(switch: Switch, describe: Describe) -> Decorator:
    """`describe` gives the wait word, or 0. Only the thread that runs the steps has its waits recorded."""
    is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling

    def decorate(original: Function) -> Function:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            recorder, thread = switch.recorder, threads.current
            if recorder is None or thread.in_operation:
                return original(*args, **kwargs)
            try:
                wait = describe(recorder, args, kwargs)
            except Exception as error:
                switch.fail(error)
                wait = 0
            if not wait or not thread.foreground:
                return original(*args, **kwargs)
            words = recorder.words
            try:
                words[WAIT_SINCE] = monotonic_ns()
                words[WAIT] = wait
                return original(*args, **kwargs)
            except BaseException:
                recorder.break_wait()
                raise
            finally:
                words[WAIT] = 0

        call_sites.note_wait_hook(hooked)
        return hooked

    return decorate
