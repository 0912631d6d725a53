"""An incident in few words, for a chat or a log."""

import html
import time

from stallscope.model.diagnosis import Event, Incident
from stallscope.model.finding import Status
from stallscope_exporters import report
from stallscope_exporters.report import plain

_MAX_SUMMARY = 400
_MAX_CULPRITS = 6
_MAX_LOG_LINES = 200
_MAX_LOG_LINE = 500


def link_to(incident: Incident, page_url: str) -> str:
    return f"{page_url}/?incident={incident.id}"


def text(incident: Incident, event: Event, link: str) -> str:
    """Slack reads `<`, `>` and `&` as markup, with which a request's id could mention a whole channel."""
    name = incident.deployment
    lines = {
        "incident_opened": f"{name} is {event.status}: {_cause(incident)}. {_summary(incident)}",
        "status_changed": f"{name} is now {event.status}: {_cause(incident)}.",
        "terminating": f"stallscope is killing {name} so that it can be restarted, because {event.detail}.",
        "termination_refused": f"stallscope is not killing {name}, because {event.detail}.",
        "termination_failed": f"stallscope could not kill {name}: {event.detail}.",
        "replica_killed": f"stallscope is killing one replica of {name}, while the others serve: {event.detail}.",
        "process_ended": f"The processes of {name} are exiting. The first was {event.process}.",
        "restarted": f"{name} has been restarted, and is not serving yet.",
        "incident_closed": f"The incident of {name} closed after {event.time - incident.opened:.0f} s: {event.detail}.",
    }
    line = lines.get(event.event, f"{name}: {event.detail or event.event}.")
    return html.escape(plain(f"{line} {link}"), quote=False)


def headline(incident: Incident, link: str) -> str:
    """One line about the incident's latest failed start. It has the time, since the next start may log it."""
    at = max(incident.failed_starts.values())
    event = next((event for event in incident.events if event.status and event.time == at), None)
    verb = "crashed" if event and event.status is Status.CRASHED else "hung"
    what = f"{incident.deployment} {verb} at {time.strftime('%H:%M:%S UTC', time.gmtime(at))}"
    if event and len(incident.failed_starts) > 1:
        return plain(f"{what}, after a restart. {event.detail[:_MAX_SUMMARY]} It began with {_cause(incident)}. {link}")
    # A stall's stored summary counts the seconds until it was suspected, and this event's until it was a hang.
    is_stall = not any(finding.is_proof for finding in incident.diagnosis.findings)
    summary = event.detail[:_MAX_SUMMARY] if is_stall and event and event.detail else _summary(incident)
    return plain(f"{what}: {_cause(incident)}. {summary} {link}")


def short_report(incident: Incident) -> str:
    """The incident's report, cut to a length that suits a log."""
    lines = [line[:_MAX_LOG_LINE] for line in report.text(incident.with_events).splitlines() if line]
    rest = len(lines) - _MAX_LOG_LINES
    return "\n".join(
        lines[:_MAX_LOG_LINES] + [f"... and {rest} more lines. The stored incident has the whole report."] * (rest > 0)
    )


def _cause(incident: Incident) -> str:
    cause = incident.diagnosis.findings[0]
    culprits = ", ".join(cause.culprits[:_MAX_CULPRITS]) + " and others" * (len(cause.culprits) > _MAX_CULPRITS)
    known_bug = f", known bug {cause.known_bug}" if cause.known_bug else ""
    return f"{cause.verdict} ({cause.confidence}), culprit {culprits or 'not known'}{known_bug}"


def _summary(incident: Incident) -> str:
    summary = incident.diagnosis.findings[0].summary
    return summary[:_MAX_SUMMARY] + "…" * (len(summary) > _MAX_SUMMARY)
