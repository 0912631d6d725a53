"""The wrapper for a call that blocks and is no operation itself."""

import sys
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from stallscope_probe.journal.layout import WAIT, WAIT_SINCE
from stallscope_probe.recording import call_sites, compiled
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import Decorator, Function, Switch, threads

Describe = Callable[[Recorder, tuple[Any, ...], dict[str, Any]], int]
Then = Callable[[Recorder, tuple[Any, ...], Any], None]
"""It gets the call's arguments and its result."""


def waiting(switch: Switch, describe: Describe, *, then: Then | None = None, unwaited: object = None) -> Decorator:
    """`describe` gives the wait word, or 0. Only the thread that runs the steps has its waits recorded.

    If all that it does is to take the word of a Work out of a table, give that as `unwaited`, for the compiled part.
    """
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
                return original(*args, **kwargs)
            if wait and thread.foreground:
                words = recorder.words
                try:
                    words[WAIT_SINCE] = monotonic_ns()
                    words[WAIT] = wait
                    result = original(*args, **kwargs)
                except BaseException:
                    recorder.break_wait()
                    raise
                finally:
                    words[WAIT] = 0
            else:
                result = original(*args, **kwargs)
            try:
                if then:
                    then(recorder, args, result)
            except Exception as error:
                switch.fail(error)
            return result

        call_sites.note_wait_hook(hooked)
        return compiled.fastest("waiting", hooked, original, switch, action=describe, then=then, unwaited=unwaited)

    return decorate
