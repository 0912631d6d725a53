"""What a sidecar tells its peers."""

import math
import time
from collections.abc import Callable, Mapping

from stallscope.model.evidence import Evidence
from stallscope.model.snapshot import Deployment, Process
from stallscope.peers import protocol
from stallscope.peers.mesh import Mesh
from stallscope.rules.divergence import first_difference
from stallscope.sources.reading import Reading

FreshEvidence = Callable[[Deployment, Mapping[str, int | None] | None], Evidence]


class PeerAnswers:
    """Each answer takes and gives JSON, on any thread. A request that is not valid raises ValueError."""

    def __init__(self, mesh: Mesh, fresh_evidence: FreshEvidence, latest: Callable[[], Reading]) -> None:
        self._mesh, self._fresh_evidence, self._latest = mesh, fresh_evidence, latest
        self._encoded: tuple[Reading, bytes] | None = None

    def snapshot(self) -> bytes:
        self._mesh.has_peers = True
        reading, encoded = self._latest(), self._encoded
        if encoded is None or encoded[0] is not reading:
            runs = list(map(_in_brief, reading.snapshot.deployments))
            body = protocol.reading(self._mesh.id, reading.snapshot.taken, bool(reading.alarmed), runs)
            self._encoded = encoded = reading, body
        return b'{"age":%f,%b' % (time.monotonic() - reading.snapshot.taken, encoded[1][1:])

    def operations(self, request: bytes) -> bytes:
        wanted, reading = protocol.OperationsWanted.model_validate_json(request), self._latest()
        first = max(1, wanted.first, wanted.last - protocol.MAX_OPERATIONS)
        found = {
            key: ring.between(first, wanted.last)
            for (key, group), ring in reading.rings.items()
            if group == wanted.group and wanted.process in (None, key)
        }
        processes = (process for deployment in reading.local.deployments for process in deployment.processes)
        steps = {process.identity.key: process.steps for process in processes if process.identity.key == wanted.process}
        return protocol.operations(found, steps)

    def evidence(self, request: bytes) -> bytes:
        wanted = protocol.EvidenceWanted.model_validate_json(request)
        answer = protocol.Evidence(processes={}, problems=[])
        for deployment in self._latest().local.deployments:
            keys = {p.name: p.identity.key for p in deployment.processes if p.identity.key in wanted.steps}
            if keys:
                steps = {name: wanted.steps[key] for name, key in keys.items()} if wanted.has_finding else None
                found = self._fresh_evidence(deployment, steps)
                answer.processes.update({keys[name]: own for name, own in found.processes.items() if name in keys})
                answer.problems += (spot.text for spot in found.problems)
                answer.codes.update({spot.text: spot.code for spot in found.problems})
        return answer.model_dump_json().encode()


def _in_brief(deployment: Deployment) -> list[Process]:
    own = {side.id for process in deployment.local for side in process.groups}
    found = {key: first_difference(members, math.inf) for key, members in deployment.groups.items() if key in own}
    diverged_at = {key: difference.number for key, difference in found.items() if difference}
    return [protocol.in_brief(process, diverged_at) for process in deployment.local]
