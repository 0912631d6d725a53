"""Takes each worker and engine through the stages of its start-up, and applies the patches of each stage.

A patch that adds or removes collectives would break a deployment in which only some ranks have it. So the ranks vote
in a store, which needs no collective that a rank without the probe would have to join. They count the votes one stage
later. Start-up's own collectives come in between, so all count the same. Workers count after warm-up, which leaves the
profile run and graph capture as they are.
"""

import collections
import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from stallscope_probe.bugs import BUGS
from stallscope_probe.bugs.entry import Bug, Config, Exposure, Stage
from stallscope_probe.hooks.vllm import identity, process, releases
from stallscope_probe.journal.codes import PatchReason
from stallscope_probe.patches import gate, kv_null_block, medusa_tp
from stallscope_probe.patches.gate import Decision
from stallscope_probe.recording.state import STEPS, Function, log
from stallscope_probe.wrapping import after, wrap

_STAGES, _VOTES, _DRAFTER_DECISIONS = "_stallscope_stages", "_stallscope_votes", "_stallscope_drafter_decisions"

# How often this process has voted on each patch. A script may build several engines on one store.
_ballots: collections.Counter[str] = collections.Counter()


def watched_modules() -> dict[str, Callable[[Any], None]]:
    """The modules of vLLM that a patch must hook as they are imported, before any stage is reached."""
    hooks: dict[str, Callable[[Any], None]] = {medusa_tp.MODULE: _watch_v0_drafter}
    [null_block] = (bug for bug in BUGS if bug.id == "kv-null-block")
    has_bug = null_block.exposure(process.installed_version("vllm")) is not Exposure.UNAFFECTED
    return hooks | (kv_null_block.HOOKS if has_bug and gate.is_chosen(null_block, os.environ) else {})


def _watch_v0_drafter(module: Any) -> None:
    """V0 builds its drafter before the process has a journal, so the worker carries the decisions until then."""

    def decorate(create_worker: Function) -> Function:
        def create_patched_worker(*args: Any, **kwargs: Any) -> Any:
            decisions = _reach("v0_drafter", kwargs, medusa_tp.config_of)
            worker = create_worker(*args, **kwargs)
            setattr(worker, _DRAFTER_DECISIONS, decisions)
            return worker

        return create_patched_worker

    wrap(module.SpecDecodeWorker, "create_worker", decorate, purpose="patch")


def adopt_worker(worker: Any) -> None:
    _announce(vars(worker).get(_DRAFTER_DECISIONS) or _reach("v0_drafter", worker, _worker_config))
    wrap(type(worker), "load_model", after(STEPS, _has_loaded), purpose="patch")
    wrap(type(worker), releases.READY_V1, after(STEPS, _has_warmed_up), purpose="patch")


def adopt_engine(engine: Any) -> None:
    """Called when the engine has its config, and again when it has its scheduler."""
    if "vllm_config" not in vars(engine) or not hasattr(engine, "preprocess_add_request"):
        return  # V0, or a release that has none of these bugs
    if _is_first_time(engine, "engine"):
        _announce(_reach("engine", engine, _engine_config))
    if "scheduler" in vars(engine) and _is_first_time(engine, "scheduler"):
        _announce(_count_votes(engine) + _reach("scheduler", engine, _engine_config))


def _has_loaded(result: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
    if _is_first_time(worker, "worker"):
        _announce(_reach("worker", worker, _worker_config))


def _has_warmed_up(result: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
    _announce(_count_votes(worker))


def _is_first_time(host: Any, stage: Stage) -> bool:
    stages = vars(host).setdefault(_STAGES, [])
    stages.append(stage)
    return bool(stages.count(stage) == 1)


def _worker_config(worker: Any) -> Config:
    return identity.worker_fields(worker) | identity.bug_facts_of(identity.worker_config(worker))


def _engine_config(engine: Any) -> Config:
    config = identity.config_of(engine.vllm_config)
    config |= identity.bug_facts_of(engine.vllm_config, vars(engine).get("scheduler"))
    config["runner"] = "v2" if getattr(engine.vllm_config, "use_v2_model_runner", False) else "v1"
    return config | ({"dp": 1} if vars(engine).get("dp_group") is None else {"moe": True})  # only MoE is in lockstep


def _reach(stage: Stage, host: Any, read_config: Callable[[Any], Config]) -> list[tuple[Bug, Decision]]:
    """Applies each patch of the stage, or votes for it. Returns the decisions that are final, and never raises."""
    decisions = []
    for bug in BUGS:
        if not bug.patch or stage not in bug.patch.stages:
            continue
        if bug.patch.is_optional and not gate.is_chosen(bug, os.environ):
            continue  # the state `off` would raise an alert
        try:
            version, code = process.installed_version("vllm"), _code_of(bug)
            decision = gate.decide(bug, read_config(host), version, os.environ, lambda: code.check_shape(host))  # noqa: B023
            if bug.patch.needs_every_rank and decision.code is not PatchReason.OTHER_CONFIG:
                _ballots[bug.id] += 1
            if decision.state == "applied" and bug.patch.needs_every_rank:
                _vote(host, bug, decision)
                continue
            if decision.state == "applied":
                code.apply(host)
        except Exception as error:
            decision = _failed(error)
        decisions.append((bug, decision))
    return decisions


def _vote(host: Any, bug: Bug, decision: Decision) -> None:
    key = f"stallscope/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}/patch/{_ballots[bug.id]}/{bug.id}"
    _voters(host)[0].add(key, 1)
    vars(host).setdefault(_VOTES, []).append((bug, decision, key))


def _count_votes(host: Any) -> list[tuple[Bug, Decision]]:
    decisions = []
    for bug, vote, key in vars(host).pop(_VOTES, ()):
        try:
            store, voters = _voters(host)
            if (in_favour := store.add(key, 0)) == voters:
                _code_of(bug).apply(host)
                decisions.append((bug, vote))
            else:
                advice = "give every rank the same vLLM release and STALLSCOPE_PATCHES"
                reason = f"only {in_favour} of {voters} ranks would apply it; {advice}"
                decisions.append((bug, Decision("refused", PatchReason.RANKS_DIFFER, reason)))
        except Exception as error:
            decisions.append((bug, _failed(error)))
    return decisions


def _voters(host: Any) -> tuple[Any, int]:
    """The store that an engine shares with its DP peers, or a worker with all workers, and how many share it."""
    if hasattr(host, "dp_store"):
        return host.dp_store, host.dp_group.size()
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    return c10d._get_default_store(), c10d.get_world_size()


def _code_of(bug: Bug) -> Any:
    return importlib.import_module(f"{__package__}.{bug.id.replace('-', '_')}")


def _failed(error: Exception) -> Decision:
    return Decision("refused", PatchReason.ERROR, f"applying it raised {type(error).__name__}. Please report this")


def _announce(decisions: list[tuple[Bug, Decision]]) -> None:
    if mistake := gate.mistake_in_setting(os.environ):
        _warn_once(mistake)
    for bug, (state, code, reason) in decisions:
        if state == "applied":
            log.info("stallscope: applied the patch %s, which %s.", bug.id, reason)
        elif state != "not_needed":
            log.warning("stallscope: the patch %s is %s: %s. %s %s", bug.id, state, reason, bug.fix, bug.workaround)
        if recorder := process.current():
            with contextlib.suppress(Exception):  # a full table is reported by the hooks that need it
                recorder.journal.add_fact("patch", id=bug.id, state=state, code=code.value, reason=reason)


@functools.cache
def _warn_once(mistake: str) -> None:
    log.warning("stallscope: %s.", mistake)
