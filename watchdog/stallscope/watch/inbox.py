"""How other threads hand their results to the loop."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Inbox:
    """It keeps only the latest result for each receiver, so a stuck loop costs no memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._results: dict[Callable[[Any], None], Any] = {}
        self._woken = threading.Event()

    def put(self, receiver: Callable[[Result], None], result: Result) -> None:
        """The loop calls `receiver(result)` at the start of its next turn."""
        with self._lock:
            self._results[receiver] = result

    def deliver(self) -> None:
        with self._lock:
            results, self._results = self._results, {}
        for receiver, result in results.items():
            receiver(result)

    def wake(self) -> None:
        """Has the loop take its next turn now."""
        self._woken.set()

    def wait(self, seconds: float) -> None:
        self._woken.wait(seconds)
        self._woken.clear()
