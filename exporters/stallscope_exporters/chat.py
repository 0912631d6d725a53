"""An incident's event as one line for a chat."""

import html

from stallscope.model.diagnosis import Event, Incident
from stallscope_exporters.report import plain

_MAX_SUMMARY = 400
_MAX_CULPRITS = 6


def text(incident: Incident, event: Event, link: str) -> str:
    """Slack reads `<`, `>` and `&` as markup, with which a request's id could mention a whole channel."""
    cause, name = incident.diagnosis.findings[0], incident.deployment
    culprits = ", ".join(cause.culprits[:_MAX_CULPRITS]) + " and others" * (len(cause.culprits) > _MAX_CULPRITS)
    gist = f"{cause.verdict} ({cause.confidence}), culprit {culprits or 'not settled'}"
    gist += f", known bug {cause.known_bug}" if cause.known_bug else ""
    summary = cause.summary[:_MAX_SUMMARY] + "…" * (len(cause.summary) > _MAX_SUMMARY)
    lines = {
        "incident_opened": f"{name} is {event.status}: {gist}. {summary}",
        "status_changed": f"{name} is now {event.status}: {gist}.",
        "terminating": f"stallscope is ending {name} for a restart, since {event.detail}.",
        "process_ended": f"{event.process} of {name} has ended.",
        "incident_closed": f"The incident of {name} closed after {event.time - incident.opened:.0f} s: {event.detail}.",
    }
    return html.escape(plain(f"{lines.get(event.event, f'{name}: {event.event}.')} {link}"), quote=False)
