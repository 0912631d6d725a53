"""What a drill reports: the object behind `drill --json`, and its text."""

from collections.abc import Iterator
from dataclasses import dataclass

from stallscope.model.finding import Verdict
from stallscope.model.scheduled_request import ScheduledRequest
from stallscope.model.snapshot import StalledRequest
from stallscope_exporters import report

PROVES_NOTHING = "A clean drill proves nothing: a hang may need traffic, timing or hardware that it did not have."


@dataclass(frozen=True, kw_only=True)
class Found:
    shape: str
    verdict: Verdict
    summary: str
    culprits: tuple[str, ...] = ()
    known_bug: str | None = None
    incident: str | None = None
    """None if only the drill saw it, as a request that got no answer."""
    fingerprint: str | None = None
    requests: tuple[StalledRequest | ScheduledRequest, ...] = ()
    reproduce: str


@dataclass(frozen=True)
class Skipped:
    """A shape that was not sent. If `ran` lists it too, only some of its requests were not."""

    shape: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class DrillResult:
    found: tuple[Found, ...] = ()
    """At most one, since a drill stops at the first."""
    ran: tuple[str, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    seed: int = 0
    same_cause: bool | None = None
    """For a drill like an incident: whether that incident's cause came back."""
    cannot_tell: str | None = None
    """Why the drill has no verdict, if it has none."""
    note: str | None = None

    def __str__(self) -> str:
        return "\n".join(map(report.plain, self._lines()))

    def _lines(self) -> Iterator[str]:
        if self.skipped:
            yield "Not sent:"
            by_reason: dict[str, list[str]] = {}
            for skipped in self.skipped:
                by_reason.setdefault(skipped.reason, []).append(
                    skipped.shape + " (in part)" * (skipped.shape in self.ran)
                )
            yield from (f"  {', '.join(names)}: {reason}" for reason, names in by_reason.items())
            yield ""
        for found in self.found:
            yield f"Found {found.verdict} in the shape {found.shape}."
            yield found.summary
            facts = {
                "Culprits": ", ".join(found.culprits),
                "Known bug": found.known_bug,
                "Fingerprint": found.fingerprint,
                "Incident": found.incident,
            }
            yield from (f"{name}: {value}" for name, value in facts.items() if value)
            yield from report.request_lines(found.requests)
            yield from ("", "To send just that shape again, restart vLLM and run:", f"  {found.reproduce}")
        if self.cannot_tell:
            yield f"The drill cannot tell: {self.cannot_tell}"
        elif not self.found:
            yield f"Nothing was found in {len(self.ran)} shape{'s' * (len(self.ran) != 1)} with the seed {self.seed}."
        if self.same_cause:
            yield from ("", "The same cause came back.")
        elif self.same_cause is not None:
            yield "The incident's cause did not come back." + " This is another one." * bool(self.found)
        if self.note:
            yield self.note
