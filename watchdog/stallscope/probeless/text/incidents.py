"""Reads what stallscope itself logged: the JSON line of each event, and the text of its report."""

import contextlib
import re

from pydantic import BaseModel, ValidationError

from stallscope.model.finding import Confidence, Status, Verdict
from stallscope.probeless.observations import LoggedIncident
from stallscope.probeless.text import wrappers
from stallscope.probeless.text.wrappers import Line
from stallscope.vllm.log_lines import LogPattern

_EVENT = LogPattern('"incident"')
_CAUSE = LogPattern(r"Cause: (\w+) \((proved|suspected)\) in (\S{1,200})")
_FACT = re.compile(r"(Culprits|Waiting|Known bug|What to do|Incident): (.*)")
_OUR_PREFIX = "stallscope: "
_REPORT = "report"
_MAX_SUMMARY = 1000


class _Event(BaseModel):
    event: str
    incident: str
    deployment: str
    verdict: str
    confidence: Confidence
    culprits: tuple[str, ...]
    known_bug: str | None = None
    summary: str
    status: Status | None = None


class IncidentReader:
    def __init__(self) -> None:
        self._incidents: dict[str, LoggedIncident] = {}
        self._closed: set[str] = set()
        self._report: LoggedIncident | None = None
        self._reads_summary = False

    @staticmethod
    def is_ours(line: Line) -> bool:
        return _OUR_PREFIX in line.text[:600]

    def read(self, line: Line) -> bool:
        """Whether the line is stallscope's, and so is not to be taken for vLLM's."""
        if _EVENT.search(line.text) and wrappers.is_event(line.text):
            with contextlib.suppress(ValidationError):
                self._event(_Event.model_validate_json(line.text[line.text.index('{"') :]), line)
                return True
        text = line.text.partition(_OUR_PREFIX)[2].strip() if self.is_ours(line) else line.text
        if found := _CAUSE.search(text):
            self._report = LoggedIncident(line.quote, found[3], _verdict(found[1]), Confidence(found[2]))
            self._incidents[_REPORT], self._reads_summary = self._report, True
            self._closed.add(_REPORT)  # nothing says when it ends
        elif self._report and (fact := _FACT.match(text)):
            self._reads_summary = False
            if fact[1] == "Culprits":
                self._report.culprits = tuple(re.findall(r"\b[a-z]+\d+\b", fact[2]))
            elif fact[1] == "Known bug":
                self._report.known_bug = fact[2]
        elif self._report and self._reads_summary and (self.is_ours(line) or not line.level):
            self._report.summary = f"{self._report.summary} {text}".strip()[:_MAX_SUMMARY]
        else:
            return self.is_ours(line)
        return True

    def _event(self, event: _Event, line: Line) -> None:
        known = self._incidents.pop(event.incident, None)
        status = event.status or (known.status if known else Status.DEGRADED)
        if event.event == "incident_closed":
            self._closed.add(event.incident)
            if event.confidence is Confidence.SUSPECTED and status is Status.DEGRADED:
                return  # it passed before it became a hang
        self._incidents[event.incident] = LoggedIncident(
            known.quote if known else line.quote,
            event.deployment,
            _verdict(event.verdict),
            event.confidence,
            status,
            event.culprits,
            event.known_bug,
            event.summary[:_MAX_SUMMARY],
        )

    def forget_closed(self) -> None:
        """vLLM has made tokens again. The closing alone clears nothing, since vLLM's end closes an incident too."""
        for name in self._closed:
            self._incidents.pop(name, None)
        self._closed.clear()

    def finish(self) -> LoggedIncident | None:
        events = (incident for name, incident in reversed(self._incidents.items()) if name != _REPORT)
        return next(events, self._incidents.get(_REPORT))


def _verdict(name: str) -> Verdict | None:
    """None for a verdict of a newer stallscope."""
    return next((verdict for verdict in Verdict if verdict == name), None)
