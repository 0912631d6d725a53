"""What the webhook, the bundle archive and the log summaries have in common."""

import abc
import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from functools import partial

from stallscope.background import in_background
from stallscope.incidents.store import IncidentStore

_LONGEST_BACK_OFF_SECONDS = 60.0


class Outlet(abc.ABC):
    """Sends stored incidents somewhere. It notes its progress beside them, so the next sidecar sends the rest."""

    name: str

    def __init__(self, store: IncidentStore, url_for: Callable[[str], str | None] = lambda deployment: None) -> None:
        """`url_for` gives the address for a deployment's name, or None if that deployment wants nothing sent."""
        self._store, self._url_for = store, url_for
        self.back_offs: dict[str, BackOff] = {}
        """One for each address that has been used, since deployments may have addresses of their own."""
        self._delivering = threading.Lock()

    def sources_up(self, deployments: Iterable[str]) -> dict[str, bool]:
        """Whether it works, if it has an address for one of these deployments or for all."""
        works = not any(back_off.is_failing for back_off in list(self.back_offs.values()))
        return {self.name: works} if any(map(self._url_for, ("", *deployments))) else {}

    def deliver(self, *, is_urgent: bool = False) -> None:
        """Sends all that is due. It may block for as long as the network does."""
        with self._delivering:
            if is_urgent:
                self.retry_now()
            self._deliver()
        if is_urgent:
            self._store.flush()

    def retry_now(self) -> None:
        for back_off in list(self.back_offs.values()):
            back_off.restart()

    @abc.abstractmethod
    def _deliver(self) -> None: ...


class BackOff:
    """The pause after a failure, which doubles with each failure in a row."""

    def __init__(self) -> None:
        self.is_failing = False
        self._seconds = self._until = 0.0

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._until

    def note(self, *, has_failed: bool) -> None:
        self.is_failing = has_failed
        self._seconds = min(_LONGEST_BACK_OFF_SECONDS, 2 * self._seconds or 1.0) if has_failed else 0.0
        self._until = time.monotonic() + self._seconds

    def restart(self) -> None:
        self._seconds = self._until = 0.0


def flush(outlets: Iterable[Outlet], seconds: float) -> None:
    """Gives every outlet a last chance, all at once, before something that may end this sidecar."""
    sent = [in_background(outlet.name, partial(outlet.deliver, is_urgent=True), on_error=None) for outlet in outlets]
    futures.wait(sent, seconds)
