"""Posts each event of an incident, in order, on a thread of its own. The address is a secret, and is never logged."""

import logging
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from stallscope.model.diagnosis import Event, Incident

log = logging.getLogger("stallscope")

MAX_PENDING = 256
_TIMEOUT_SECONDS = 10.0
_BACK_OFF_SECONDS = (1, 2, 4, 8, 16, 32, 60, 60, 60, 60)
_WORTH_ANOTHER_TRY = (408, 425, 429)

Body = dict[str, Any]


class Webhook:
    def __init__(self, url: str, page_url: str, text: Callable[[Incident, Event, str], str]) -> None:
        """`text` makes a line for a chat of an incident, its event, and its link."""
        self._url, self._page_url, self._text = url, page_url.rstrip("/"), text
        self._pending: deque[Body] = deque()
        self._changed = threading.Condition()
        self._hurry = threading.Event()
        self._is_posting = False
        self.works = True
        threading.Thread(target=self._run, name="webhook", daemon=True).start()

    def tell(self, incident: Incident, event: Event) -> None:
        link, cause = f"{self._page_url}/?incident={incident.id}", incident.diagnosis.findings[0]
        body = {
            "event": event.event,
            "time": event.time,
            "incident": incident.id,
            "deployment": incident.deployment,
            "status": event.status or incident.diagnosis.status,
            "text": self._text(incident, event, link),
            "url": link,
            "host": socket.gethostname(),
            "process": event.process,
            **{name: getattr(cause, name) for name in ("verdict", "confidence", "culprits", "known_bug")},
        }
        with self._changed:
            if len(self._pending) == MAX_PENDING:  # a large deployment's deaths must not push out the news of its hang
                self._pending.remove(next((each for each in self._pending if each["process"]), self._pending[0]))
            self._pending.append(body)
            self._changed.notify_all()

    def flush(self, seconds: float) -> None:
        """For a sidecar that is about to end."""
        self._hurry.set()
        with self._changed:
            self._changed.wait_for(lambda: not self._pending and not self._is_posting, seconds)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._is_posting = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._pending)
                body, self._is_posting = self._pending.popleft(), True
            for seconds in _BACK_OFF_SECONDS:
                if not self._needs_another_try(body):
                    break
                self._hurry.wait(seconds)
                self._hurry.clear()

    def _needs_another_try(self, body: Body) -> bool:
        import httpx  # only here, so that a sidecar without an event does not pay its memory

        try:
            with httpx.stream(
                "POST", self._url, json=body, timeout=_TIMEOUT_SECONDS
            ) as response:  # its body is not read
                code = response.status_code
        except Exception as error:  # its message may hold the address
            self._note(f"cannot be reached ({type(error).__name__})")
            return True
        self._note(None if response.is_success else f"answered {code}")
        return code >= 500 or code in _WORTH_ANOTHER_TRY

    def _note(self, failure: str | None) -> None:
        if failure and self.works:
            log.error("The webhook %s. Check STALLSCOPE_WEBHOOK_URL; nothing else is held up.", failure)
        self.works = failure is None
