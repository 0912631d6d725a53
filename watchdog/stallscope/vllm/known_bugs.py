"""Names a known bug when the evidence fits it, and nothing that is known of the deployment contradicts it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stallscope.model.finding import Finding, KnownBug, in_order
from stallscope.model.snapshot import Config, Deployment, PatchState, Stack
from stallscope.vllm import exposure, signatures
from stallscope_probe import bugs
from stallscope_probe.bugs import facts
from stallscope_probe.bugs.entry import Bug, Exposure


def name(
    deployment: Deployment, findings: Sequence[Finding], stacks: Mapping[str, Stack] | None = None
) -> list[Finding]:
    """Only the cause is named. What follows from it has the same culprits."""
    if not findings or findings[0].known_bug:
        return list(findings)
    head, *rest = findings
    config, fitting = exposure.config_of(deployment), []
    for bug in bugs.BUGS:
        if (culprits := signatures.culprits(bug, head, deployment, config, stacks)) is None:
            continue
        process = deployment.by_name.get(culprits[0]) if culprits else None
        identity = process.identity if process else deployment.identity
        patches = (*identity.patches, *(patch for process in deployment.core for patch in process.identity.patches))
        patch = next((patch for patch in patches if patch.id == bug.id), None)
        is_absent = bug.exposure(identity.versions.get("vllm"), config.get("runner")) is Exposure.UNAFFECTED
        if not (is_absent or bug.is_ruled_out_by(config) or (patch and patch.state in ("applied", "not_needed"))):
            fitting.append((bug, culprits, patch))
    # Where two bugs share a signature, either name could send the reader the wrong way.
    if not fitting or any(other.signatures == fitting[0][0].signatures for other, *_ in fitting[1:]):
        return list(findings)
    bug, culprits, patch = fitting[0]
    named = _named(_blaming(head, culprits), bug, patch)
    return [named, *(_blaming(each, culprits) if each.culprits == head.culprits else each for each in rest)]


def possible(config: Config, version: str | None) -> list[Bug]:
    """The bugs that this release and config are known to have, and that could be a hang's first cause."""
    config = facts.derived(config, version)
    affected = (bug for bug in bugs.BUGS if bug.exposure(version, config.get("runner")) is Exposure.AFFECTED)
    return [bug for bug in affected if bug.fits(config) and not bug.follows_a_failure]


def _blaming(finding: Finding, culprits: tuple[str, ...]) -> Finding:
    waiting = in_order({*finding.waiting, *finding.culprits}.difference(culprits))
    return replace(finding, culprits=culprits, waiting=waiting)


def _named(finding: Finding, bug: Bug, patch: PatchState | None) -> Finding:
    state = (
        f"stallscope's patch for it is {patch.state}: {patch.reason}." if patch else "stallscope has a patch for it."
    )
    if patch is None or patch.state == "off":
        state += f" Restart with {bug.patch_setting} to apply it."
    title = f"This is a known bug: {bug.title[0].lower()}{bug.title[1:]}."
    advice = " ".join(filter(None, (title, bug.fix, state if bug.patch else "", f"Workaround: {bug.workaround}")))
    if bug.follows_a_failure:
        advice = f"{finding.advice} {advice}"
    advice += f" See {bug.link} ({bug.how_known})."
    patch_state = patch.state if patch else None
    details = KnownBug(bug.title, bug.releases, bug.fix, bug.workaround, patch_state, bug.link, bug.how_known)
    return replace(finding, known_bug=bug.id, known_bug_details=details, advice=advice)
