"""Puts patches on a worker: on every rank, or on none.

The three DP patches each add collectives, so one that only some ranks had would break a set-up that works without
it. Ranks therefore vote in torch's store as they load, which needs no collective that a rank without the probe would
have to join. The profile run's all-reduces come between the last vote and the first count, so all count the same.
The patches go on after warm-up, which leaves the profile run and graph capture as they are.
"""

import itertools
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from stallscope_probe.bugs import DRAFTER_SKIPPED, EAGLE_DP_DUMMY_RUN, EMPTY_STEP, MEDUSA_TP, Bug
from stallscope_probe.hooks.vllm import identity, releases
from stallscope_probe.patches import (
    autotune_cache,
    ballot,
    drafter_skipped,
    eagle_dp_dummy_run,
    empty_step,
    error_unreported,
    gate,
    lost_wakeup,
    medusa_tp,
)
from stallscope_probe.patches.shape import Unfamiliar
from stallscope_probe.recording.state import Function
from stallscope_probe.wrapping import wrap


class _Patch(NamedTuple):
    bug: Bug
    check_shape: Callable[[Any], None]
    apply: Callable[[Any], None]


_DP_PATCHES = (
    _Patch(EAGLE_DP_DUMMY_RUN, eagle_dp_dummy_run.check_shape, eagle_dp_dummy_run.apply),
    _Patch(DRAFTER_SKIPPED, drafter_skipped.check_shape, drafter_skipped.apply),
    _Patch(EMPTY_STEP, empty_step.check_shape, empty_step.apply),
)
_VOTES = "_stallscope_votes"

# A script may build several engines on one store.
_ballots = itertools.count()


def adopt(worker: Any) -> None:
    config = identity.config_of(identity.worker_config(worker))
    is_v1 = hasattr(worker, releases.READY_V1)
    known: identity.Config = {**config, "runner": "v1" if is_v1 else "v0"}
    voted_on = [patch.bug for patch in _DP_PATCHES if is_v1 and patch.bug.fits(config)]
    facts = {**known, **identity.bug_facts_of(identity.worker_config(worker))}
    gate.put_on(lost_wakeup.BUG, facts, lost_wakeup.check_shape, lost_wakeup.apply)
    if gate.is_chosen(error_unreported.BUG):
        shape, apply = error_unreported.check_shape, error_unreported.apply
        gate.put_on(error_unreported.BUG, facts, partial(shape, worker), partial(apply, worker))
    if gate.is_chosen(autotune_cache.BUG):
        gate.put_on(autotune_cache.BUG, facts, autotune_cache.check_shape, autotune_cache.apply)
    for bug in (MEDUSA_TP, *(patch.bug for patch in _DP_PATCHES)):
        if bug not in voted_on:
            made = vars(worker).get(medusa_tp.DECISION) if bug is MEDUSA_TP else None
            gate.announce(bug, made or gate.decide(bug, known, _out_of_reach))
    if voted_on:
        wrap(type(worker), "load_model", _then(_vote), purpose="patch")
        wrap(type(worker), releases.READY_V1, _then(_count), purpose="patch")


def _out_of_reach() -> None:
    raise Unfamiliar("its worker is not built the usual way")


def _then(action: Callable[[Any], None]) -> Callable[[Function], Function]:
    def decorate(original: Function) -> Function:
        def hooked(worker: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(worker, *args, **kwargs)
            action(worker)
            return result

        return hooked

    return decorate


def _vote(worker: Any) -> None:
    if _VOTES in vars(worker):
        return
    config = identity.worker_fields(worker)
    prefix = f"stallscope/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}/patch/{next(_ballots)}"
    votes = vars(worker)[_VOTES] = []
    for patch in (patch for patch in _DP_PATCHES if patch.bug.fits(config)):
        decision = gate.decide(patch.bug, config, partial(patch.check_shape, worker))
        if vote := ballot.cast(patch.bug, decision, f"{prefix}/{patch.bug.id}", _store):
            votes.append((patch, vote))


def _count(worker: Any) -> None:
    votes = vars(worker).get(_VOTES, [])
    while votes:
        patch, vote = votes.pop(0)
        ballot.count(vote, _store, sys.modules["torch.distributed"].get_world_size, partial(patch.apply, worker))


def _store() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()
