"""Decides whether a patch goes on, and says so."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from stallscope_probe.bugs import BUGS, Bug, Config, Exposure, choice, facts
from stallscope_probe.hooks.vllm import process
from stallscope_probe.journal.codes import PatchReason, code_of
from stallscope_probe.patches.shape import AlreadyFixed, Unfamiliar
from stallscope_probe.recording.state import log


class Decision(NamedTuple):
    state: str
    reason: str


def decided(state: str, code: PatchReason, reason: str) -> Decision:
    return Decision(state, code.says(reason))


def decide(bug: Bug, config: Config, check_shape: Callable[[], object]) -> Decision:
    """`applied` means that the caller should apply the patch. Never raises."""
    version = process.installed_version("vllm")
    exposure = bug.exposure(version, config.get("runner"))
    if not bug.fits(facts.derived(config, version)):
        return decided("not_needed", PatchReason.OTHER_CONFIG, f"the bug needs {bug.needs}")
    if exposure is Exposure.UNAFFECTED:
        reason = f"vLLM {version} with this model runner does not have the bug"
        return decided("not_needed", PatchReason.OTHER_RELEASE, reason)
    named = _named(_setting())
    if not is_chosen(bug):
        return decided("off", PatchReason.TURNED_OFF, f"STALLSCOPE_PATCHES is {_setting()[:200]!r}")
    try:
        check_shape()
    except AlreadyFixed as fixed:
        return decided("not_needed", PatchReason.ALREADY_FIXED, f"this build has a fix of its own: {fixed}")
    except Exception as error:
        found = error if isinstance(error, Unfamiliar) else f"reading it raised {type(error).__name__}"
        reason = f"this build's code is not what the patch was written for: {found}"
        return decided("refused", PatchReason.UNFAMILIAR_CODE, reason)
    if exposure is Exposure.UNKNOWN and bug.id not in named:
        reason = f"{version!r} is no release that was examined; name the patch in STALLSCOPE_PATCHES to apply it"
        return decided("refused", PatchReason.UNKNOWN_RELEASE, reason)
    if not bug.patch_is_local and facts.groups_may_change(config):
        reason = "with elastic EP or fault tolerance, a rank that lacks the patch could join later"
        return decided("refused", PatchReason.RANKS_MAY_JOIN, reason)
    return decided("applied", PatchReason.AFFECTED, bug.patch[:1].lower() + bug.patch[1:].rstrip("."))


def is_chosen(bug: Bug) -> bool:
    return choice.is_chosen(bug, _setting())


def put_on(bug: Bug, config: Config, check_shape: Callable[[], object], apply: Callable[[], object]) -> None:
    """For a patch that each process decides on by itself. Never raises."""
    decision = decide(bug, config, check_shape)
    if decision.state == "applied":
        try:
            apply()
        except Exception as error:
            decision = failed_to_apply(error)
    announce(bug, decision)


def failed_to_apply(error: Exception) -> Decision:
    return decided("refused", PatchReason.ERROR, f"applying it raised {type(error).__name__}")


def announce(bug: Bug, decision: Decision) -> None:
    if decision.state == "applied":
        log.info("stallscope: applied the patch %s, which %s.", bug.id, decision.reason)
    elif decision.state != "not_needed":
        log.warning("stallscope: the patch %s is %s: %s. %s %s", bug.id, *decision, bug.fix, bug.workaround)
    if recorder := process.current():
        with contextlib.suppress(Exception):  # a full table is reported by the hooks that need it
            recorder.journal.add_fact("patch", id=bug.id, code=code_of(decision.reason), **decision._asdict())


def _setting() -> str:
    return os.environ.get("STALLSCOPE_PATCHES", "").strip().lower()


@functools.cache
def _named(setting: str) -> frozenset[str]:
    named = choice.words(setting) - {"auto", "off"}
    known = [bug.id for bug in BUGS if bug.patch]
    if unknown := sorted(named.difference(known)):
        log.warning("stallscope: STALLSCOPE_PATCHES has %r. Use auto, off, or some of: %s.", unknown, ",".join(known))
    return named
