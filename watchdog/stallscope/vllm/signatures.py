"""Holds a finding against the signatures in `stallscope_probe.bugs`."""

from stallscope.model.finding import Divergence, Finding, Side, in_order
from stallscope.model.snapshot import UNNUMBERED, Config, Deployment, Process
from stallscope_probe.bugs import AtDivergence, Bug, Exposure, InFinding, SidePattern


def culprits(bug: Bug, finding: Finding, deployment: Deployment) -> tuple[str, ...] | None:
    """Whom the bug blames, or None if the finding fits none of its signatures."""
    identity = deployment.identity
    if finding.divergence and (blamed := at_divergence(bug, finding.divergence, identity.config)):
        return in_order(blamed)
    exposure = bug.exposure(identity.versions.get("vllm"), identity.config.get("runner"))
    if exposure is not Exposure.AFFECTED or not bug.fits(identity.config):
        return None
    for signature in bug.signatures:
        if isinstance(signature, InFinding) and finding.verdict in signature.verdicts:
            fitting = tuple(name for name in finding.culprits if _is_like(deployment.by_name[name], signature))
            if fitting or not (signature.role or signature.error or signature.waits):
                return fitting
    return None


def at_divergence(bug: Bug, divergence: Divergence, config: Config) -> list[str]:
    """The culprits, or nothing."""
    for signature in bug.signatures:
        if not isinstance(signature, AtDivergence) or divergence.group not in (signature.groups or [divergence.group]):
            continue
        if signature.from_stacks and not (divergence.number == UNNUMBERED and bug.fits(config)):
            continue
        some = [side for side in divergence.sides if _fits(side, signature.some, config)]
        rest = [side for side in divergence.sides if side not in some]
        pattern = signature.rest
        if some and (rest and all(_fits(side, pattern, config) for side in rest) if pattern else not rest):
            return [name for side in (rest if signature.blames_rest else some) for name in side.processes]
    return []


def _is_like(process: Process, signature: InFinding) -> bool:
    raised, wait = process.mark("raise"), process.wait or process.broken_wait
    return (
        signature.role in (None, *process.identity.roles)
        and signature.error in (None, raised and raised.error)
        and signature.waits in (None, wait and wait.kind.value)
    )


def _fits(side: Side, pattern: SidePattern, config: Config) -> bool:
    asks = any("has_unfinished" in frame.function for frame in side.call_site)
    wanted_and_found = (
        (pattern.kinds, side.kind in pattern.kinds),
        (pattern.called_from, _called_from(side, pattern.called_from)),
        (pattern.has, all(getattr(side, name) == value for name, value in pattern.has.items())),
        (pattern.is_drafting, side.draft_pass or _called_from(side, "/spec_decode/")),
        (pattern.has_left_step, side.opens_step or side.operation is None or asks),
        (pattern.asks_if_unfinished, asks),
        (pattern.skipped_drafter_near_limit, side.previous_undrafted_length and _is_near_limit(side, config)),
    )
    return all(found for wanted, found in wanted_and_found if wanted)


def _called_from(side: Side, fragment: str) -> bool:
    return any(fragment in "/".join(("", *frame.file.split("/")[-2:])) for frame in side.call_site)


def _is_near_limit(side: Side, config: Config) -> bool:
    """Under async scheduling a request's length is known only to within one step's drafts."""
    limit = int(config.get("draft_max_model_len") or config.get("max_model_len") or 0)
    return side.previous_undrafted_length + 2 * int(config.get("spec_tokens", 1)) > limit
