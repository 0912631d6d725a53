"""What a sidecar tells its peers, and the evidence that it asks of them."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from stallscope.evidence.gather import Evidence, steps_at_fault
from stallscope.model.finding import Finding
from stallscope.model.snapshot import Deployment, Process, Snapshot
from stallscope.rules import partings
from stallscope.sources.peers import wire
from stallscope.sources.peers.link import Link, PeerFailed
from stallscope.watch.readings import Readings

FreshEvidence = Callable[[Deployment, Mapping[str, int | None] | None], Evidence]


class PeerDesk:
    """Each answer takes and gives JSON. A request that is not valid raises ValueError."""

    def __init__(self, readings: Readings, fresh_evidence: FreshEvidence) -> None:
        self._readings, self._fresh_evidence = readings, fresh_evidence
        self._brief: tuple[Snapshot, bytes] | None = None

    def snapshot(self) -> bytes:
        snapshot, self._readings.has_peers = self._readings.snapshot, True
        if self._brief is None or self._brief[0] is not snapshot:
            reading = wire.Reading.model_construct(
                sidecar=self._readings.mesh.id,
                taken=snapshot.taken,
                alarmed=bool(self._readings.alarmed),
                runs=[_in_brief(each) for each in snapshot.deployments],
            )
            self._brief = snapshot, reading.model_dump_json().encode()
        return b'{"age":%f,%b' % (time.monotonic() - snapshot.taken, self._brief[1][1:])

    def operations(self, request: bytes) -> bytes:
        wanted = wire.OperationsWanted.model_validate_json(request)
        first = max(1, wanted.first, wanted.last - wire.MAX_OPERATIONS)
        rings = {
            key: ring
            for (key, group), ring in self._readings.rings.items()
            if group == wanted.group and wanted.process in (None, key)
        }
        processes = (process for each in self._readings.local.deployments for process in each.processes)
        answer = wire.Operations.model_construct(
            operations={key: ring.between(first, wanted.last) for key, ring in rings.items()},
            steps={each.identity.key: list(each.steps) for each in processes if each.identity.key == wanted.process},
        )
        return answer.model_dump_json().encode()

    def evidence(self, request: bytes) -> bytes:
        wanted = wire.EvidenceWanted.model_validate_json(request)
        answer = wire.Evidence(processes={}, problems=[])
        for deployment in self._readings.local.deployments:
            keys = {each.name: each.identity.key for each in deployment.processes if each.identity.key in wanted.steps}
            if keys:
                steps = {name: wanted.steps[key] for name, key in keys.items()} if wanted.has_finding else None
                found = self._fresh_evidence(deployment, steps)
                answer.processes.update({keys[name]: each for name, each in found.processes.items() if name in keys})
                answer.problems += found.problems
        return answer.model_dump_json().encode()


def _in_brief(deployment: Deployment) -> list[Process]:
    own = {side.id for process in deployment.local for side in process.groups}
    found = {key: partings.first(members, math.inf) for key, members in deployment.groups.items() if key in own}
    parted_at = {key: parting.number for key, parting in found.items() if parting}
    return [wire.in_brief(process, parted_at) for process in deployment.local]


def remote_evidence(deployment: Deployment, finding: Finding | None, links: Mapping[str, Link]) -> Evidence:
    steps = steps_at_fault(finding) or {}

    def ask(origin: str) -> Evidence:
        names = {each.identity.key: each.name for each in deployment.processes if each.origin == origin}
        wanted = wire.EvidenceWanted(steps={k: steps.get(name) for k, name in names.items()}, has_finding=bool(finding))
        try:
            answer = links[origin].evidence(wanted)
        except PeerFailed as error:
            return Evidence(problems=(f"There are no stacks from the peer {origin}: it {error}.",))
        found = {names[key]: each for key, each in answer.processes.items() if key in names}
        return Evidence(found, tuple(answer.problems))

    origins, evidence = {process.origin for process in deployment.processes if process.origin in links}, Evidence()
    with ThreadPoolExecutor(max(1, len(origins))) as pool:
        for found in pool.map(ask, filter(None, origins)):
            evidence = found.over(evidence)
    return evidence
