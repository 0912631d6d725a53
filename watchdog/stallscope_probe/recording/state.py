"""What the probe keeps per process and per thread, and the switches that keep its errors away from vLLM."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

from stallscope_probe import LOGGER
from stallscope_probe.journal import layout
from stallscope_probe.journal.codes import Unrecorded
from stallscope_probe.journal.layout import Blind
from stallscope_probe.recording import call_sites
from stallscope_probe.recording.recorder import Recorder

log = logging.getLogger(LOGGER)

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]


class ThreadState:
    def __init__(self) -> None:
        self.foreground = threading.current_thread() is threading.main_thread()
        self.in_operation = self.has_recorded = False
        self.in_dummy_run = self.in_forward_pass = False


class _Threads(threading.local):
    state_type = ThreadState

    def __init__(self) -> None:
        self.current = self.state_type()

    def __reduce__(self) -> str:
        return "threads"


threads = _Threads()


class Switch:
    """One family of hooks. They record while `recorder` is set, and pass straight through otherwise."""

    __slots__ = ("failure", "family", "recorder")

    def __init__(self, family: Blind) -> None:
        self.family = family
        self.recorder: Recorder | None = None
        self.failure: str | None = None

    def __reduce__(self) -> str:
        """By name, since cloudpickle copies a hook's closure when its class cannot be imported."""
        return str(self.family.name)

    def connect(self, recorder: Recorder | None) -> None:
        self.recorder = recorder
        if self.failure:
            self._disconnect()

    def fail(self, error: BaseException) -> None:
        if self.failure:
            return
        site = "".join(f" in {function} ({file}:{line})" for function, file, line in call_sites.raise_site(error)[:1])
        # Our own errors carry no user data. Any other message might.
        own = type(error).__module__.startswith(call_sites.PACKAGE)
        self.failure = str(error) if own else type(error).__name__ + site
        log.warning(
            "stallscope: no longer recording %s in this process (%s). vLLM is not affected. "
            "Please report this with your vLLM version.",
            str(self.family.name).lower(),
            self.failure,
        )
        self._disconnect()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)

    def _disconnect(self) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder is not None:
            recorder.words[layout.BLIND] |= self.family
            with contextlib.suppress(Exception):
                text = f"does not record {str(self.family.name).lower()}: {self.failure}"
                recorder.blind_spot(Unrecorded.HOOK_FAILED, text)


OPERATIONS = Switch(Blind.OPERATIONS)
QUEUES = Switch(Blind.QUEUES)
STEPS = Switch(Blind.STEPS)
SCHEDULER = Switch(Blind.SCHEDULER)
STOPS = Switch(Blind.STOPS)
NOTES = Switch(Blind.NOTES)
DEVICE = Switch(Blind.DEVICE)
REQUESTS = Switch(Blind.REQUESTS)
RESCUE = Switch(Blind.RESCUE)
SWITCHES = (OPERATIONS, QUEUES, STEPS, SCHEDULER, STOPS, NOTES, DEVICE, REQUESTS, RESCUE)
