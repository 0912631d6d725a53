"""Puts patches on an engine.

DP engines vote before they start their workers, and count once they have a scheduler. The workers of all replicas have
met in between, so all count the same.
"""

from functools import partial
from types import ModuleType
from typing import Any

from stallscope_probe.hooks.vllm import identity
from stallscope_probe.patches import (
    ballot,
    duplicate_resume,
    dynamic_draft_count,
    gate,
    load_draft_blocks,
    lost_wakeup,
    null_block,
)

_VOTED_ON = (duplicate_resume, dynamic_draft_count)
_ON_THE_SCHEDULER = (null_block, load_draft_blocks)
_VOTES, _IS_DONE = "_stallscope_votes", "_stallscope_is_patched"


def adopt(engine: Any) -> None:
    own = vars(engine)
    if "vllm_config" not in own or not hasattr(engine, "preprocess_add_request") or _IS_DONE in own:
        return  # V0, or a release that has none of these bugs
    scheduler = own.get("scheduler")
    config = {**identity.config_of(engine.vllm_config), **identity.bug_facts_of(engine.vllm_config, scheduler)}
    if _VOTES not in own:
        own[_VOTES] = [_vote(engine, patch, config) for patch in _VOTED_ON]
    if scheduler is None:
        return
    own[_IS_DONE] = True
    for patch, vote in zip(_VOTED_ON, own[_VOTES], strict=True):
        if vote:
            ballot.count(vote, lambda: engine.dp_store, engine.dp_group.size, partial(patch.apply, engine))
    gate.put_on(lost_wakeup.BUG, config, lost_wakeup.check_shape, lost_wakeup.apply)
    for patch in _ON_THE_SCHEDULER:
        gate.put_on(patch.BUG, config, partial(patch.check_shape, engine), partial(patch.apply, engine))


def _vote(engine: Any, patch: ModuleType, config: identity.Config) -> ballot.Vote | None:
    is_in_lockstep = vars(engine).get("dp_group") is not None
    layout: identity.Config = {"moe": True} if is_in_lockstep else {"dp": 1}
    decision = gate.decide(patch.BUG, config | layout, partial(patch.check_shape, engine))
    return ballot.cast(patch.BUG, decision, f"stallscope/patch/{patch.BUG.id}", lambda: engine.dp_store)
