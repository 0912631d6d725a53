"""Asks the other nodes for their processes' evidence."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from stallscope.evidence.gather import steps_at_fault
from stallscope.model.blind_spots import Unseen
from stallscope.model.evidence import Evidence
from stallscope.model.finding import Finding
from stallscope.model.snapshot import Deployment
from stallscope.peers import protocol
from stallscope.peers.client import PeerClient, PeerFailed


def remote_evidence(deployment: Deployment, finding: Finding | None, clients: Mapping[str, PeerClient]) -> Evidence:
    steps = steps_at_fault(finding) or {}

    def ask(origin: str) -> Evidence:
        names = {each.identity.key: each.name for each in deployment.processes if each.origin == origin}
        wanted = protocol.EvidenceWanted(
            steps={k: steps.get(name) for k, name in names.items()}, has_finding=bool(finding)
        )
        try:
            answer = clients[origin].evidence(wanted)
        except PeerFailed as error:
            return Evidence(
                problems=(Unseen.PEER_UNAVAILABLE.says(f"There are no stacks from the peer {origin}: it {error}."),)
            )
        found = {names[key]: each for key, each in answer.processes.items() if key in names}
        return Evidence(found, tuple(map(Unseen.EVIDENCE_FAILED.says, answer.problems)))

    origins, evidence = {process.origin for process in deployment.processes if process.origin in clients}, Evidence()
    with ThreadPoolExecutor(max(1, len(origins))) as pool:
        for found in pool.map(ask, filter(None, origins)):
            evidence = found.over(evidence)
    return evidence
