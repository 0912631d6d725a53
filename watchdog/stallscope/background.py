import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def in_background(name: str, work: Callable[[], Result]) -> Future[Result]:
    """Runs on a daemon thread. An executor's would keep the process from ending while a read of /proc blocks."""
    future = Future[Result]()
    threading.Thread(target=lambda: future.set_result(work()), name=name, daemon=True).start()
    return future
