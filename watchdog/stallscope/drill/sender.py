"""Sends a drill's shapes one after another, on a thread of its own, since any of them may never end."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping

from stallscope.drill.result import Skipped
from stallscope.drill.traffic import CannotSend, Idle, Layout, Shape, Target, Traffic
from stallscope.model.errors import InputError

OTHER_TRAFFIC = (
    "this server has other traffic, and a drill is meant to hang what it is pointed at. "
    "Use a staging server that nobody else sends to."
)
_OUT_OF_TIME = "the time ran out; --seconds gives more"
_BETWEEN_SHAPES_SECONDS = 0.1  # so that the time of a finding tells its shape
_SIGHT_SECONDS = 15.0
_MAX_REASONS = 3
_SHARES = 3  # a shape gets at most a third of the time that is left, so that a slow one does not crowd out the rest


class Sender:
    """Other threads may read its fields, and set its events."""

    def __init__(self, target: Target, layout: Layout, seed: int, salt: int, progress: Callable[[str], None]) -> None:
        self._target, self._layout, self._seed, self._salt, self._progress = target, layout, seed, salt, progress
        self.started: list[tuple[float, str]] = []
        """Each shape that has begun, after the time since the epoch at which it did."""
        self.ran: list[str] = []
        self.skipped: list[Skipped] = []
        self.failure: str | None = None
        """Why vLLM no longer serves."""
        self.error: Exception | None = None
        self.is_seen = threading.Event()
        """The sidecar has seen steps of the drill, so it does watch this server."""
        self.stopped = threading.Event()
        """No further wave is to begin."""
        self.cancelled = threading.Event()
        """The present wave is to be given up too."""
        self.deadline = self.shape_deadline = math.inf
        """When all shapes and the present one are out of time, on the monotonic clock."""
        self.is_done = threading.Event()

    def start(self, shapes: Mapping[str, Shape], optional: Iterable[tuple[str, Shape]], seconds: float) -> None:
        """Those that are `optional` are not missed if the time runs out."""

        def run() -> None:
            try:
                self._send_all(shapes, optional)
            except Exception as error:
                self.error = error
            finally:
                self.is_done.set()

        self.deadline = time.monotonic() + seconds
        threading.Thread(target=run, name="stallscope-drill", daemon=True).start()

    def _send_all(self, shapes: Mapping[str, Shape], optional: Iterable[tuple[str, Shape]]) -> None:
        for index, (name, shape) in enumerate(shapes.items()):
            if self.failure:
                return
            if self._is_past(self.deadline):
                self.skipped.append(Skipped(name, _OUT_OF_TIME))
            else:
                self._send_shape(name, shape, shares=min(_SHARES, len(shapes) - index))
        for name, shape in optional:
            if self.failure or self._is_past(self.deadline):
                return
            self._send_shape(name, shape, shares=1)

    def _is_past(self, deadline: float) -> bool:
        return bool(self._target.largest(self.stopped.is_set() or time.monotonic() > deadline))

    def _send_shape(self, name: str, shape: Shape, shares: int) -> None:
        now = time.monotonic()
        self.shape_deadline = now + (self.deadline - now) / shares
        self.cancelled.clear()
        self.started.append((time.time(), name))
        accepted, reasons = 0, list[str]()
        try:
            for wave in shape(Traffic(self._layout, f"{self._seed}/{name}", self._salt)):
                if isinstance(wave, Idle):
                    self.stopped.wait(wave.seconds)
                    continue
                if not accepted and not reasons:
                    self._progress(f"Sending {name}")
                elif self._is_past(self.shape_deadline):
                    reasons.append(_OUT_OF_TIME)
                    break
                sent = self._target.send(wave, self.cancelled)
                accepted, reasons = accepted + sent.accepted, reasons + sent.errors
                self.failure = self._target.failure() if sent.errors else None
                if self.failure:
                    return
                if self.cancelled.is_set():
                    reasons.append(_OUT_OF_TIME)
        except CannotSend as error:
            reasons.append(str(error))
        self.ran += [name] * bool(accepted)
        if reasons:
            self.skipped.append(Skipped(name, "; ".join(list(dict.fromkeys(reasons))[:_MAX_REASONS])))
        if not self.stopped.is_set():
            self._check_server(accepted)

    def _check_server(self, accepted: int) -> None:
        if self._target.has_other_requests():
            raise InputError(f"the drill stopped: {OTHER_TRAFFIC}")
        if accepted:
            time.sleep(_BETWEEN_SHAPES_SECONDS)
            if not self.is_seen.wait(_SIGHT_SECONDS):
                self.stopped.set()
