"""Which known bugs a release and config have. `check`, the sidecar and `explain` all ask here."""

from collections.abc import Iterable, Mapping
from typing import Literal

from stallscope.model.finding import BugExposure
from stallscope.model.snapshot import Config, Deployment
from stallscope_probe import bugs
from stallscope_probe.bugs import facts
from stallscope_probe.bugs.entry import Bug, Exposure
from stallscope_probe.journal.codes import PatchReason

_ORDER = ("exposed", "possible", "patched")


def config_of(deployment: Deployment) -> Config:
    """Only an engine knows the size of its KV cache."""
    identity = deployment.identity
    engine = next((each.identity for each in deployment.core if each.is_engine), identity)
    return facts.derived({**engine.bug_facts, **identity.bug_facts, **identity.config}, identity.versions.get("vllm"))


def of_deployment(deployment: Deployment) -> tuple[BugExposure, ...]:
    if not (version := deployment.identity.versions.get("vllm")):
        return ()
    states = {patch for process in deployment.core for patch in process.identity.patches}
    lacking = {patch.id for patch in states if patch.state != "applied"}
    patched = {patch.id: "stallscope's patch is on." for patch in states if patch.id not in lacking}
    fixed = {patch.id for patch in states if patch.code == PatchReason.ALREADY_FIXED}
    return tuple(each for each in listed(config_of(deployment), version, patched) if each.id not in fixed)


def listed(config: Config, version: str | None, patched: Mapping[str, str]) -> list[BugExposure]:
    """`config` has been through `facts.derived`. `patched` gives a sentence for each bug whose patch is on."""
    found = [_exposure(bug, config, version, patched.get(bug.id)) for bug in bugs.BUGS]
    return sorted(filter(None, found), key=lambda each: _ORDER.index(each.exposure))


def restart_warnings(found: Iterable[BugExposure]) -> list[str]:
    """For a deployment that STALLSCOPE_ON_HANG may end."""
    hanging = {bug.id for bug in bugs.BUGS if bug.hangs_a_restart}
    warning = "STALLSCOPE_ON_HANG ends a hang for a restart, but a restart may hang on the known bug"
    return [
        f"{warning} {each.id}. {each.workaround}" for each in found if each.id in hanging and each.exposure != "patched"
    ]


def _exposure(bug: Bug, config: Config, version: str | None, patched: str | None) -> BugExposure | None:
    runner = config.get("runner")
    of_release = bug.exposure(version, runner)
    if of_release is Exposure.UNAFFECTED or bug.is_ruled_out_by(config):
        return None
    unknown = [facts.source_of(name) for name in (*bug.conditions, *bug.triggers) if name not in config]
    if of_release is Exposure.UNKNOWN:
        unknown.append("whether this release has it")
    elif runner is None and bug.exposure(version, "another") is Exposure.UNAFFECTED:
        unknown.append("the model runner")
    exposure: Literal["exposed", "possible", "patched"] = "patched" if patched else "possible" if unknown else "exposed"
    reason = f"Affected releases: {bug.releases}. It needs {bug.needs}."
    if patched:
        reason += f" {patched}"
    else:
        reason += f" Not known: {'; '.join(dict.fromkeys(unknown))}." if unknown else " All of that holds here."
    patch = f" stallscope has a patch: {bug.patch_setting}." if bug.patch and not patched else ""
    advice = bug.workaround + patch
    return BugExposure(bug.id, exposure, reason, advice, bug.fixed_in, bug.title, bug.signs, bug.link, bug.how_known)
