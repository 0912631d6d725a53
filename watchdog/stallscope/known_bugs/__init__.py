"""Names a known bug when the evidence fits it, and nothing that is known of the deployment contradicts it."""

from collections.abc import Sequence
from dataclasses import replace

from stallscope.known_bugs.signatures import CATALOGUE
from stallscope.model.finding import Finding, KnownBug, in_order
from stallscope.model.snapshot import Deployment, PatchState
from stallscope_probe.bugs import Bug, Exposure


def name(deployment: Deployment, findings: Sequence[Finding]) -> list[Finding]:
    """Only the cause is named. What follows from it has the same culprits."""
    if not findings or (divergence := findings[0].divergence) is None:
        return list(findings)
    head, *rest = findings
    for bug, signature in CATALOGUE:
        culprits = in_order(signature(divergence, deployment.identity.config))
        if culprits and not _is_contradicted(bug, deployment, culprits):
            named = _named(_blaming(head, culprits), bug, _patch(bug, deployment, culprits))
            return [named, *(_blaming(each, culprits) if each.culprits == head.culprits else each for each in rest)]
    return list(findings)


def _is_contradicted(bug: Bug, deployment: Deployment, culprits: Sequence[str]) -> bool:
    identity = deployment.by_name[culprits[0]].identity
    patch = _patch(bug, deployment, culprits)
    return (
        bug.is_ruled_out_by(identity.config)
        or bug.exposure(identity.versions.get("vllm"), identity.config.get("runner")) is Exposure.UNAFFECTED
        or (patch is not None and patch.state in ("applied", "not_needed"))
    )


def _patch(bug: Bug, deployment: Deployment, culprits: Sequence[str]) -> PatchState | None:
    return next((patch for patch in deployment.by_name[culprits[0]].identity.patches if patch.id == bug.id), None)


def _blaming(finding: Finding, culprits: tuple[str, ...]) -> Finding:
    waiting = in_order({*finding.waiting, *finding.culprits}.difference(culprits))
    return replace(finding, culprits=culprits, waiting=waiting)


def _named(finding: Finding, bug: Bug, patch: PatchState | None) -> Finding:
    state = (
        f"stallscope's patch for it is {patch.state}: {patch.reason}." if patch else "stallscope has a patch for it."
    )
    if patch is None or patch.state == "off":
        state += " Restart with STALLSCOPE_PATCHES=auto to apply it."
    advice = (
        f"This is a known bug: {bug.title[0].lower()}{bug.title[1:]}. {bug.fix} {state} Workaround: {bug.workaround}"
    )
    details = KnownBug(bug.title, bug.releases, bug.fix, bug.workaround, patch.state if patch else None)
    return replace(finding, known_bug=bug.id, known_bug_details=details, advice=advice)
