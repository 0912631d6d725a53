"""Caps a reader's sleep. Its caller looks at the queue after each sleep, and keeps its own deadline."""

import sys
from typing import Any

from stallscope_probe.hooks.vllm import releases
from stallscope_probe.patches.shape import AlreadyFixed, Source
from stallscope_probe.recording.state import Function
from stallscope_probe.wrapping import wrap

_LONGEST_SLEEP_MS = 1000


def check_shape(worker_or_engine: Any) -> None:
    queues = sys.modules[releases.QUEUE_MODULE]
    if hasattr(queues, "SHM_READER_RECHECK_INTERVAL_MS"):
        raise AlreadyFixed("a reader looks at its queue again")
    sleep, read = Source(queues.SpinCondition, "wait"), Source(queues.MessageQueue, "acquire_read")
    sleep.expect(sleep.calls("poll") and sleep.mentions("timeout_ms"), "does not sleep on a socket")
    read.expect(read.calls_in_loop("wait"), "does not sleep in a loop")


def apply(worker_or_engine: Any) -> None:
    def decorate(wait: Function) -> Function:
        def wait_briefly(condition: Any, timeout_ms: int | None = None) -> Any:
            return wait(condition, _LONGEST_SLEEP_MS if timeout_ms is None else min(timeout_ms, _LONGEST_SLEEP_MS))

        return wait_briefly

    wrap(sys.modules[releases.QUEUE_MODULE].SpinCondition, "wait", decorate, purpose=__name__)
