import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

log = logging.getLogger("stallscope")

Result = TypeVar("Result")


def in_background(name: str, work: Callable[[], Result], *, on_error: Result) -> Future[Result]:
    """Runs the work on a daemon thread. An executor's would keep the process from ending while a read of /proc blocks.

    If the work raises, the error is logged and the result is `on_error`, so that nobody waits for it in vain.
    """
    future = Future[Result]()

    def run() -> None:
        try:
            result = work()
        except Exception:
            log.exception("The sidecar's task %s failed, and the sidecar goes on without it. Please report this.", name)
            result = on_error
        future.set_result(result)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future
