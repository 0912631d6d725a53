"""What the exporters need of a sidecar."""

from typing import Protocol

from stallscope.model.diagnosis import Diagnosis, Incident, IncidentSummary, Tally


class Incidents(Protocol):
    def summaries(self) -> list[IncidentSummary]: ...

    def get(self, incident_id: str) -> Incident | None: ...

    def bundle(self, incident_id: str, extras: dict[str, str]) -> bytes | None: ...


class Backend(Protocol):
    @property
    def works(self) -> bool: ...

    @property
    def incidents(self) -> Incidents: ...

    def diagnosis(self, *, stacks: bool = False) -> Diagnosis: ...

    def tally(self) -> Tally: ...
