"""What a sidecar tells its peers."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from stallscope.model.evidence import Evidence
from stallscope.model.snapshot import Deployment, Process
from stallscope.peers import protocol, protocol_v1, transit
from stallscope.peers.mesh import Mesh
from stallscope.rules.divergence import first_difference
from stallscope.sources.reading import Reading

FreshEvidence = Callable[[Deployment, Mapping[str, int | None] | None], Evidence]


class Reader(Protocol):
    mesh: Mesh
    latest: Reading

    @property
    def has_peers(self) -> bool: ...

    @has_peers.setter
    def has_peers(self, has_asked: bool) -> None: ...


class PeerAnswers:
    """Each answer takes and gives JSON, on any thread. A request that is not valid raises ValueError."""

    def __init__(
        self, reader: Reader, fresh_evidence: FreshEvidence, latest: Callable[[], Reading] | None = None
    ) -> None:
        self._reader, self._fresh_evidence = reader, fresh_evidence
        self._latest = latest or (lambda: reader.latest)
        self._encoded: tuple[Reading, bool, bytes] | None = None

    def snapshot(self, version: int = 1) -> bytes:
        """`version` is the newest that the peer knows."""
        self._reader.has_peers = True
        reading, is_named, encoded = self._latest(), version >= protocol.VERSION, self._encoded
        if encoded is None or encoded[0] is not reading or encoded[1] != is_named:
            runs = [_in_brief(each) for each in reading.snapshot.deployments]
            encode = protocol.reading if is_named else protocol_v1.reading
            body = encode(self._reader.mesh.id, reading.snapshot.taken, bool(reading.alarmed), runs)
            self._encoded = encoded = reading, is_named, body
        return b'{"age":%f,%b' % (time.monotonic() - reading.snapshot.taken, encoded[2][1:])

    def operations(self, request: bytes) -> bytes:
        wanted, reading = protocol.OperationsWanted.model_validate_json(request), self._latest()
        first = max(1, wanted.first, wanted.last - protocol.MAX_OPERATIONS)
        found = {
            key: ring.between(first, wanted.last)
            for (key, group), ring in reading.rings.items()
            if group == wanted.group and wanted.process in (None, key)
        }
        processes = (process for each in reading.local.deployments for process in each.processes)
        steps = {each.identity.key: list(each.steps) for each in processes if each.identity.key == wanted.process}
        return (protocol.operations if wanted.version >= protocol.VERSION else protocol_v1.operations)(found, steps)

    def evidence(self, request: bytes) -> bytes:
        wanted = protocol.EvidenceWanted.model_validate_json(request)
        answer = protocol.Evidence(processes={}, problems=[])
        for deployment in self._latest().local.deployments:
            keys = {each.name: each.identity.key for each in deployment.processes if each.identity.key in wanted.steps}
            if keys:
                steps = {name: wanted.steps[key] for name, key in keys.items()} if wanted.has_finding else None
                found = self._fresh_evidence(deployment, steps)
                answer.processes.update({keys[name]: each for name, each in found.processes.items() if name in keys})
                answer.problems += (spot.text for spot in found.problems)
        return answer.model_dump_json().encode()


def _in_brief(deployment: Deployment) -> list[Process]:
    own = {side.id for process in deployment.local for side in process.groups}
    found = {key: first_difference(members, math.inf) for key, members in deployment.groups.items() if key in own}
    parted_at = {key: difference.number for key, difference in found.items() if difference}
    return [transit.in_brief(process, parted_at) for process in deployment.local]
