"""Which known bugs a release and config have. `check`, the sidecar and `explain` all ask here."""

from collections.abc import Iterable, Mapping
from typing import Literal

from stallscope.model.finding import BugExposure
from stallscope.model.snapshot import Config, Deployment
from stallscope_probe import bugs
from stallscope_probe.bugs import facts
from stallscope_probe.bugs.entry import Bug, Exposure, is_nightly, release_of
from stallscope_probe.journal.codes import PatchReason

ORDER = ("exposed", "possible", "note", "patched")
_IS_PATCHED = {
    "applied": "stallscope's patch is applied.",
    "expected": "stallscope's patch fixes it, provided that vLLM runs with the probe.",
}


def config_of(deployment: Deployment) -> Config:
    """Only an engine knows the size of its KV cache."""
    identity = deployment.identity
    engine = next((process.identity for process in deployment.core if process.is_engine), identity)
    return facts.derived({**engine.bug_facts, **identity.bug_facts, **identity.config}, identity.versions.get("vllm"))


def of_deployment(deployment: Deployment) -> tuple[BugExposure, ...]:
    if not (version := deployment.identity.versions.get("vllm")):
        return ()
    states = {patch for process in deployment.core for patch in process.identity.patches}
    # A patch counts only if no process lacks it, so any other state replaces `applied`.
    ordered = sorted(states, key=lambda patch: (patch.state != "applied", patch.reason))
    patches = {patch.id: (patch.state, patch.reason) for patch in ordered}
    fixed = {patch.id for patch in states if patch.code == PatchReason.ALREADY_FIXED}
    return tuple(bug for bug in listed(config_of(deployment), version, patches) if bug.id not in fixed)


def listed(config: Config, version: str | None, patches: Mapping[str, tuple[str, str]]) -> list[BugExposure]:
    """`config` has been through `facts.derived`. `patches` has each patch's state and its reason.

    Before a launch, a state may also be `expected` or `unknown`.
    """
    return in_order(filter(None, (_exposure(bug, config, version, patches.get(bug.id)) for bug in bugs.BUGS)))


def in_order(found: Iterable[BugExposure]) -> list[BugExposure]:
    return sorted(found, key=lambda bug: ORDER.index(bug.exposure))


def restart_warnings(found: Iterable[BugExposure]) -> list[str]:
    """For a deployment that STALLSCOPE_ON_HANG may end."""
    hanging = {bug.id for bug in bugs.BUGS if bug.hangs_a_restart}
    warning = "STALLSCOPE_ON_HANG kills a hung vLLM so that it is restarted, but the restart may hang on the known bug"
    return [f"{warning} {bug.id}. {bug.workaround}" for bug in found if bug.id in hanging and bug.exposure != "patched"]


def _exposure(bug: Bug, config: Config, version: str | None, patch: tuple[str, str] | None) -> BugExposure | None:
    runner = config.get("runner")
    of_release = _of_release(bug, version, runner)
    if of_release is Exposure.UNAFFECTED or bug.is_ruled_out_by(config):
        return None
    unknown = [facts.source_of(name) for name in (*bug.conditions, *bug.triggers) if name not in config]
    if of_release is Exposure.UNKNOWN:
        unknown.append("whether this release has it")
    elif runner is None and bug.exposure(version, "another") is Exposure.UNAFFECTED:
        unknown.append("the model runner")
    state, why = patch or ("", "")
    if state == "unknown":
        unknown.append(f"whether stallscope's patch will be applied ({why})")
    reason, advice = f"It affects vLLM {bug.releases}. It needs {bug.needs}.", bug.workaround
    exposure: Literal["exposed", "possible", "note", "patched"]
    if state in _IS_PATCHED:
        exposure, reason = "patched", f"{reason} {_IS_PATCHED[state]}"
    elif bug.follows_a_failure:
        exposure, reason = "note", f"{reason} It causes no hang by itself, and only matters once something else fails."
    elif unknown:
        exposure, reason = "possible", f"{reason} Not known: {'; '.join(dict.fromkeys(unknown))}."
    else:
        exposure, reason = "exposed", f"{reason} This launch meets all of these conditions."
    if state == "refused":
        advice += f" stallscope's patch is not applied here: {why}."
    elif bug.patch and state in ("", "off"):
        advice += f" stallscope has a patch. Set {bug.patch_setting} to apply it."
    return BugExposure(bug.id, exposure, reason, advice, bug.fixed_in, bug.title, bug.signs, bug.link, bug.how_known)


def _of_release(bug: Bug, version: str | None, runner: object) -> Exposure:
    """A nightly build is numbered after an older tag, so it may have the bugs and the fixes of the next releases."""
    release = release_of(version)
    if not (release and is_nightly(version)):
        return bug.exposure(version, runner)
    later = (f"0.{release[1] + ahead}.0" for ahead in (1, 2))
    exposures = {bug.exposure(candidate, runner) for candidate in (version, *later)}
    return exposures.pop() if len(exposures) == 1 else Exposure.UNKNOWN
