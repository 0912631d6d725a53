"""Decides whether a patch goes on. The probe asks as vLLM starts, and `stallscope check` asks before a launch."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from stallscope_probe import setting
from stallscope_probe.bugs import BUGS, facts
from stallscope_probe.bugs.entry import Bug, Config, Exposure
from stallscope_probe.journal.codes import PatchReason
from stallscope_probe.patches.shape import AlreadyFixed, Unfamiliar


class Decision(NamedTuple):
    state: str
    code: PatchReason
    reason: str


def _words(variables: Mapping[str, str]) -> set[str]:
    return {word.strip() for word in setting("PATCHES", variables).split(",")} - {""}


def is_chosen(bug: Bug, variables: Mapping[str, str]) -> bool:
    words = _words(variables)
    return bug.patch is not None and (bug.id in words or ("auto" in words and not bug.patch.is_optional))


def mistake_in_setting(variables: Mapping[str, str]) -> str | None:
    known = [bug.id for bug in BUGS if bug.patch]
    unknown = sorted(_words(variables) - {"auto", "off", *known})
    return f"STALLSCOPE_PATCHES has {unknown!r}. Use auto, off, or some of: {','.join(known)}" if unknown else None


def decide(
    bug: Bug,
    config: Config,
    version: str | None,
    variables: Mapping[str, str],
    check_shape: Callable[[], object] | None = None,
) -> Decision:
    """The state `applied` means that the caller should apply the patch.

    Before a launch there is no `check_shape`, and the decision is the one for the case that the bug turns out to apply.
    Its state is `unknown` if the launch does not show enough.
    """
    assert bug.patch
    config = facts.derived(config, version)
    exposure = bug.exposure(version, config.get("runner"))
    if bug.is_ruled_out_by(config) or (check_shape and not bug.fits(config)):
        return Decision("not_needed", PatchReason.OTHER_CONFIG, f"the bug needs {bug.needs}")
    if exposure is Exposure.UNAFFECTED:
        reason = f"vLLM {version} with this model runner does not have the bug"
        return Decision("not_needed", PatchReason.OTHER_RELEASE, reason)
    if not is_chosen(bug, variables):
        name = "PROBE" if setting("PROBE", variables) in ("off", "observe") else "PATCHES"
        return Decision("off", PatchReason.TURNED_OFF, f"STALLSCOPE_{name} is {setting(name, variables)[:200]!r}")
    try:
        if obstacle := bug.patch.obstacle(config):
            return Decision("refused", PatchReason.UNSUPPORTED_CONFIG, str(obstacle))
    except KeyError as error:
        if not (check_shape and error.args[0] == "minor"):  # the shape of a build without a release number decides
            reason = f"it depends on {facts.source_of(error.args[0])}"
            return Decision("refused" if check_shape else "unknown", PatchReason.UNSUPPORTED_CONFIG, reason)
    try:
        if check_shape:
            check_shape()
    except AlreadyFixed as fixed:
        return Decision("not_needed", PatchReason.ALREADY_FIXED, f"this build has a fix of its own: {fixed}")
    except Exception as error:
        found = error if isinstance(error, Unfamiliar) else f"reading it raised {type(error).__name__}"
        reason = f"this build's code is not what the patch was written for: {found}"
        return Decision("refused", PatchReason.UNFAMILIAR_CODE, reason)
    if exposure is Exposure.UNKNOWN and bug.id not in _words(variables):
        reason = f"vLLM {version} was not examined; name the patch in STALLSCOPE_PATCHES to apply it"
        return Decision("refused", PatchReason.UNKNOWN_RELEASE, reason)
    if bug.patch.needs_every_rank and facts.groups_may_change(config):
        reason = "with elastic EP or fault tolerance, a rank that lacks the patch could join later"
        return Decision("refused", PatchReason.RANKS_MAY_JOIN, reason)
    return Decision("applied", PatchReason.AFFECTED, bug.patch.does)
