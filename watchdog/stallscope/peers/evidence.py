"""Asks the other nodes for their processes' evidence."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from stallscope.evidence.step_at_fault import of_divergence
from stallscope.model.blind_spots import BlindSpot, Unseen
from stallscope.model.evidence import Evidence
from stallscope.model.finding import Finding
from stallscope.model.snapshot import Deployment
from stallscope.peers import protocol
from stallscope.peers.client import PeerClient, PeerFailed


def remote_evidence(deployment: Deployment, finding: Finding | None, clients: Mapping[str, PeerClient]) -> Evidence:
    steps = of_divergence(finding) if finding else {}

    def ask(origin: str) -> Evidence:
        names = {process.identity.key: process.name for process in deployment.processes if process.origin == origin}
        wanted = protocol.EvidenceWanted(
            steps={k: steps.get(name) for k, name in names.items()}, has_finding=bool(finding)
        )
        try:
            answer = clients[origin].evidence(wanted)
        except PeerFailed as error:
            problem = Unseen.PEER_UNAVAILABLE.says(f"There are no stacks from the peer {origin}: it {error}.")
            return Evidence(problems=(problem,))
        found = {names[key]: own for key, own in answer.processes.items() if key in names}
        problems = (BlindSpot(answer.codes.get(text, Unseen.EVIDENCE_FAILED.value), text) for text in answer.problems)
        return Evidence(found, tuple(problems))

    origins, evidence = {process.origin for process in deployment.processes if process.origin in clients}, Evidence()
    with ThreadPoolExecutor(max(1, len(origins))) as pool:
        for found in pool.map(ask, filter(None, origins)):
            evidence = found.over(evidence)
    return evidence
