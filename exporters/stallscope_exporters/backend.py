"""What the exporters need of a sidecar."""

from typing import Protocol

from stallscope.model.diagnosis import Diagnosis, Incident, IncidentSummary, Tally


class Incidents(Protocol):
    def summaries(self) -> list[IncidentSummary]: ...

    def get(self, incident_id: str) -> Incident | None: ...

    def bundle(self, incident_id: str, extras: dict[str, str]) -> bytes | None: ...


class Peers(Protocol):
    """Answers for other sidecars, in JSON. A request that is not valid raises ValueError."""

    def snapshot(self) -> bytes: ...

    def operations(self, request: bytes) -> bytes: ...

    def evidence(self, request: bytes) -> bytes: ...


class Backend(Protocol):
    @property
    def peers(self) -> Peers: ...

    @property
    def works(self) -> bool: ...

    @property
    def incidents(self) -> Incidents: ...

    def diagnosis(self, *, stacks: bool = False, with_peers: bool = True) -> Diagnosis: ...

    def tally(self) -> Tally: ...
