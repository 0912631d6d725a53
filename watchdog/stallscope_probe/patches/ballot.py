"""A vote in a store, by which a patch goes on every process or on none, with no collective."""

from collections.abc import Callable
from typing import Any, NamedTuple

from stallscope_probe.bugs import Bug
from stallscope_probe.journal.codes import PatchReason
from stallscope_probe.patches import gate


class Vote(NamedTuple):
    bug: Bug
    key: str
    decision: gate.Decision


def cast(bug: Bug, decision: gate.Decision, key: str, store: Callable[[], Any]) -> Vote | None:
    """None, and an announcement, unless this process is for it."""
    if decision.state == "applied":
        try:
            store().add(key, 1)
            return Vote(bug, key, decision)
        except Exception as error:
            reason = f"the other ranks cannot be asked ({type(error).__name__})"
            decision = gate.decided("refused", PatchReason.ERROR, reason)
    gate.announce(bug, decision)
    return None


def count(vote: Vote, store: Callable[[], Any], voters: Callable[[], int], apply: Callable[[], object]) -> None:
    """Only after something that every voter takes part in once it has voted."""
    decision = vote.decision
    try:
        ready, ranks = store().add(vote.key, 0), voters()
        if ready == ranks:
            apply()
        else:
            reason = f"only {ready} of {ranks} ranks would apply it; give all the same vLLM and STALLSCOPE_PATCHES"
            decision = gate.decided("refused", PatchReason.RANKS_DIFFER, reason)
    except Exception as error:
        decision = gate.failed_to_apply(error)
    gate.announce(vote.bug, decision)
