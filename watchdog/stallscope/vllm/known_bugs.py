"""Names a known bug when the evidence fits it, and nothing that is known of the deployment contradicts it."""

from collections.abc import Sequence
from dataclasses import replace

from stallscope.model.finding import Finding, KnownBug, in_order
from stallscope.model.snapshot import Config, Deployment, Identity, PatchState
from stallscope.vllm import signatures
from stallscope_probe import bugs
from stallscope_probe.bugs import Bug, Exposure


def name(deployment: Deployment, findings: Sequence[Finding]) -> list[Finding]:
    """Only the cause is named. What follows from it has the same culprits."""
    if not findings:
        return []
    head, *rest = findings
    for bug in bugs.BUGS:
        if (culprits := signatures.culprits(bug, head, deployment)) is None:
            continue
        identity = deployment.by_name[culprits[0]].identity if culprits else deployment.identity
        patch = next((patch for patch in identity.patches if patch.id == bug.id), None)
        if not _is_contradicted(bug, identity, patch):
            named = _named(_blaming(head, culprits), bug, patch)
            return [named, *(_blaming(each, culprits) if each.culprits == head.culprits else each for each in rest)]
    return list(findings)


def possible(config: Config, version: str | None) -> list[Bug]:
    """Those that this release and config are known to have. By default a drafter has its model's TP size."""
    config = {"draft_tp": config.get("tp", 1), **config}
    return [b for b in bugs.BUGS if b.fits(config) and b.exposure(version, config.get("runner")) is Exposure.AFFECTED]


def _is_contradicted(bug: Bug, identity: Identity, patch: PatchState | None) -> bool:
    return (
        bug.is_ruled_out_by(identity.config)
        or bug.exposure(identity.versions.get("vllm"), identity.config.get("runner")) is Exposure.UNAFFECTED
        or (patch is not None and patch.state in ("applied", "not_needed"))
    )


def _blaming(finding: Finding, culprits: tuple[str, ...]) -> Finding:
    waiting = in_order({*finding.waiting, *finding.culprits}.difference(culprits))
    return replace(finding, culprits=culprits, waiting=waiting)


def _named(finding: Finding, bug: Bug, patch: PatchState | None) -> Finding:
    state = (
        f"stallscope's patch for it is {patch.state}: {patch.reason}." if patch else "stallscope has a patch for it."
    )
    if patch is None or patch.state == "off":
        state += " Restart with STALLSCOPE_PATCHES=auto to apply it."
    title = f"This is a known bug: {bug.title[0].lower()}{bug.title[1:]}."
    advice = " ".join(filter(None, (title, bug.fix, bug.patch and state, f"Workaround: {bug.workaround}")))
    details = KnownBug(bug.title, bug.releases, bug.fix, bug.workaround, patch.state if patch else None)
    return replace(finding, known_bug=bug.id, known_bug_details=details, advice=advice)
