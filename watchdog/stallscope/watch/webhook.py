"""Posts the events of stored incidents, in order. The address is a secret, and is never logged."""

import asyncio
import contextlib
import email.utils
import functools
import hashlib
import logging
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from stallscope.incidents.outlet import BackOff, Outlet
from stallscope.incidents.tracker import IncidentTracker
from stallscope.model.diagnosis import Event, Incident, IncidentSummary

log = logging.getLogger("stallscope")

_PACE_SECONDS = 1.0  # Slack allows one post a second
_TIMEOUT_SECONDS = 10.0
_LONGEST_RETRY_AFTER_SECONDS = 3600.0
_GIVE_UP_SECONDS = 24 * 3600
_STACKS_SECONDS = 5.0
_WORTH_ANOTHER_TRY = (408, 425, 429)


class _Pending(NamedTuple):
    time: float
    incident: str
    position: int
    url: str


class Webhook(Outlet):
    name = "webhook"

    def __init__(
        self,
        tracker: IncidentTracker,
        url_for: Callable[[str], str | None],
        link_to: Callable[[Incident], str],
        text: Callable[[Incident, Event, str], str],
    ) -> None:
        """`text` makes a chat's line of an incident, an event and a link."""
        store = tracker.store  # a tracker has marked the open incidents that it resumed as in use
        super().__init__(store, url_for)
        self._link_to, self._text = link_to, text
        self._history = {kept.id: len(kept.events) for kept in store.summaries() if kept.id not in store.in_use}
        """A new address is not told of incidents that were over before this sidecar started, or are another's."""
        self._paced_until: dict[str, float] = {}
        self._refuses_until: dict[str, float] = {}

    def _deliver(self) -> None:
        while due := [pending for pending in self._pending() if self._may_post(pending.url)]:
            _, incident_id, position, url = min(due)
            time.sleep(max(0.0, self._paced_until.get(url, 0.0) - time.monotonic()))
            incident = self._store.get(incident_id)
            if incident is None or self._post(url, self._body(incident, position)):
                self._store.set_note(incident_id, _note_for(url), str(position + 1))

    def _pending(self) -> list[_Pending]:
        """The next event of each incident that has one to post."""
        found = []
        for summary in self._store.summaries():
            if url := self._url_for(summary.deployment):
                noted = self._store.note(summary.id, _note_for(url))
                posted = int(noted) if noted and noted.isdecimal() else self._history.get(summary.id, 0)
                later = range(posted, len(summary.events))
                position = next((index for index in later if _is_news(summary, index)), len(summary.events))
                if later and noted != str(position):  # with a note, the next sidecar does not take it for history
                    self._store.set_note(summary.id, _note_for(url), str(position))
                if position < len(summary.events) and not _awaits_fingerprint(summary):
                    found.append(_Pending(summary.events[position].time, summary.id, position, url))
        return found

    def _may_post(self, url: str) -> bool:
        is_welcome = time.monotonic() >= self._refuses_until.get(url, 0.0)
        return is_welcome and self.back_offs.setdefault(url, BackOff()).is_over

    def _body(self, incident: Incident, position: int) -> dict[str, Any]:
        event, cause = incident.events[position], incident.diagnosis.findings[0]
        link = self._link_to(incident)
        statuses = [earlier.status for earlier in incident.events[: position + 1] if earlier.status]
        return {
            "event": event.event,
            "time": event.time,
            "incident": incident.id,
            "deployment": incident.deployment,
            "status": statuses[-1] if statuses else incident.diagnosis.status,
            "text": self._text(incident, event, link),
            "url": link,
            "host": socket.gethostname(),
            "process": event.process,
            **{
                name: getattr(cause, name) for name in ("verdict", "confidence", "culprits", "known_bug", "fingerprint")
            },
        }

    def _post(self, url: str, body: dict[str, Any]) -> bool:
        """Returns whether the event is done with: the receiver took it, or refused it for good."""
        import httpx  # only here, so that a sidecar without an event does not pay its memory

        async def post() -> httpx.Response:
            async with httpx.AsyncClient(timeout=None) as client, client.stream("POST", url, json=body) as response:
                return response  # its body is not read

        try:
            response = asyncio.run(asyncio.wait_for(post(), _TIMEOUT_SECONDS))
        except Exception as error:  # its message may hold the address
            failure, is_done = f"cannot be reached ({type(error).__name__})", False
        else:
            failure = "" if response.is_success else f"answered {response.status_code}"
            is_done = response.status_code < 500 and response.status_code not in _WORTH_ANOTHER_TRY
            if not is_done:
                self._refuses_until[url] = time.monotonic() + _seconds_in(response.headers.get("Retry-After", ""))
        self._paced_until[url], back_off = time.monotonic() + _PACE_SECONDS, self.back_offs[url]
        if failure and not back_off.is_failing:
            log.error("The webhook %s. Check STALLSCOPE_WEBHOOK_URL.", failure)
        back_off.note(has_failed=bool(failure))
        return is_done


@functools.cache
def _note_for(url: str) -> str:
    """The name of the note that says how many of an incident's events this address has had."""
    return f"posted-{hashlib.sha256(url.encode()).hexdigest()[:12]}"


def _awaits_fingerprint(incident: IncidentSummary) -> bool:
    """A stall's first event waits a moment for the stacks that its fingerprint is made from."""
    return not (incident.fingerprint or incident.closed) and 0 <= time.time() - incident.opened < _STACKS_SECONDS


def _is_news(incident: IncidentSummary, position: int) -> bool:
    """Of the processes that end in one start of a deployment, only the first is posted."""
    event, earlier = incident.events[position], incident.events_of_start(before=position)
    is_same_ending = event.event == "process_ended" and any(other.event == event.event for other in earlier)
    return not is_same_ending and time.time() - event.time < _GIVE_UP_SECONDS


def _seconds_in(retry_after: str) -> float:
    """The header holds a number of seconds or a date."""
    seconds = 0.0
    with contextlib.suppress(ValueError, OverflowError):
        if retry_after.replace(".", "", 1).isdecimal():
            seconds = float(retry_after)
        else:
            seconds = email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    return min(seconds, _LONGEST_RETRY_AFTER_SECONDS)
