"""Adds to a stall's summary what its culprit is doing, and which replicas it holds up."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stallscope.model.diagnosis import ProcessEvidence
from stallscope.model.finding import Finding, Status, Verdict
from stallscope.model.snapshot import Deployment
from stallscope.rules import messages
from stallscope.rules.earlier import is_proof
from stallscope.rules.waits import is_idle
from stallscope.vllm import frames

# Their culprits keep moving, so one stack of them says nothing.
_MOVING = (Verdict.STRAGGLER, Verdict.REQUEST_STALLED)


def added_to(
    findings: Sequence[Finding],
    deployment: Deployment,
    evidence: Mapping[str, ProcessEvidence],
    replicas: Mapping[int, Status],
) -> tuple[Finding, ...]:
    # A suspicion beside a proof that holds is the incident's stored cause, which has been told in full.
    is_past = any(is_proof(finding) and not finding.outlived for finding in findings)
    return tuple(each if is_past else _told(each, deployment, evidence, replicas) for each in findings)


def _told(
    finding: Finding, deployment: Deployment, evidence: Mapping[str, ProcessEvidence], replicas: Mapping[int, Status]
) -> Finding:
    culprits = [deployment.by_name[name] for name in finding.culprits if name in deployment.by_name]
    if is_proof(finding) or not culprits or not all(process.alive for process in culprits):
        return finding
    first, added = culprits[0], ""
    if finding.verdict not in _MOVING and not is_idle(first, first.wait):
        own = evidence.get(first.name, ProcessEvidence())
        site = frames.own_work(own.stack or ()) if own.stack_source in ("py-spy", "probe") else ()
        if site:
            during = f", during the RPC {first.rpc}" if first.rpc else ""
            added += f" {first.name} was seen in {messages.site(site)}{during}."
        elif first.rpc:
            added += f" The last RPC of {first.name} was {first.rpc}."
    if Status.HEALTHY in replicas.values():
        held = [str(each) for each in sorted({p.identity.replica for p in culprits if p.is_worker or p.is_engine})]
        added += f" This holds up only {messages.agree(held, 'replica', 'replicas')} {messages.names(held)}." * bool(
            held
        )
    return replace(finding, summary=finding.summary + added) if added else finding
