"""RPCs that are no part of a step, such as a weight sync or a wake-up. The journal calls one that is running a task."""

import threading
from typing import Any

from stallscope_probe.hooks.vllm import releases
from stallscope_probe.journal.layout import Phase
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import STEPS, Function, threads
from stallscope_probe.wrapping import wrap_everywhere


def begin(recorder: Recorder, method: object) -> bool:
    """`method` is a name, a function or a pickled one. Returns whether it is a task."""
    name = method if type(method) is str else str(getattr(method, "__name__", "<function>"))
    recorder.begin_rpc(name)
    is_task = name not in releases.STEP_RPCS and recorder.phase >= Phase.SERVING
    if is_task:
        recorder.begin_task()
    return is_task


def watch_direct_calls(module: Any) -> None:
    """A worker in its engine's process, or behind a method of a Ray actor, gets its RPCs from no queue."""
    wrap_everywhere(module, releases.RUN_METHOD, _called)


def _called(original: Function) -> Function:
    def hooked(*args: Any, **kwargs: Any) -> Any:
        recorder, is_task = STEPS.recorder, False
        if recorder is None or recorder.has_task:
            return original(*args, **kwargs)
        try:
            # Fault tolerance calls its own objects in the same way, from other threads.
            if args[1:] and "worker" in recorder.roles and hasattr(args[0], releases.STEP):
                threads.current.foreground, recorder.thread = True, threading.get_ident()
                is_task = begin(recorder, args[1])
        except Exception as error:
            STEPS.fail(error)
        try:
            return original(*args, **kwargs)
        finally:
            if is_task:
                recorder.end_task()

    return hooked
