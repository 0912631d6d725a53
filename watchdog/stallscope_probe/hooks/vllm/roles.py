"""Notices when a process becomes a front end, an engine or a worker, and hooks what that role needs."""

import multiprocessing
from collections.abc import Callable
from typing import Any

from stallscope_probe.hooks.torch import membership
from stallscope_probe.hooks.vllm import engine, identity, process, queues, ray_actors, releases, setup, steps, stops
from stallscope_probe.journal.codes import Unrecorded
from stallscope_probe.journal.layout import Phase
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import OPERATIONS, SCHEDULER, STEPS, STOPS
from stallscope_probe.wrapping import after, on_assignment, wrap

_UNSEEN = {
    Unrecorded.COMPILED_COLLECTIVES: "collectives that torch.compile inlines or fuses are not tracked",
    Unrecorded.ASYNC_TP: "the symmetric-memory collectives of async TP are not tracked",
    Unrecorded.MICRO_BATCHES: "collectives of micro-batch threads are counted but not compared",
    Unrecorded.KV_TRANSFERS: "KV transfers are not tracked",
    Unrecorded.RAY_CHANNELS: "waits in Ray's channels are not tracked",
}


def watch_front_end(module: Any) -> None:
    wrap(module.EngineArgs, "create_engine_config", after(STOPS, adopt_front_end))


def watch_engine(module: Any, name: str, then: Callable[[Any], None] = lambda core: None) -> None:
    """`then` gets an engine when it has its config, and again when it has its scheduler."""

    def and_then(action: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        def both(core: Any, value: Any) -> None:
            with SCHEDULER.guard():
                action(core, value)
            then(core)

        return both

    core = getattr(module, name)
    if core.__module__ == module.__name__:
        actions: dict[str, Callable[[Any, Any], None]] = {
            "vllm_config": and_then(adopt_engine),
            "scheduler": and_then(_adopt_scheduler),
            "dp_group": engine.watch_dp_group,
        }
        on_assignment(SCHEDULER, core, actions)


def watch_worker_wrapper(module: Any, adopt: Callable[[Any, Any], None]) -> None:
    """`adopt` gets the wrapper and its new worker."""
    if wrapper := getattr(module, "WorkerWrapperBase", None):
        on_assignment(STEPS, wrapper, {"worker": adopt})


def adopt_front_end(config: Any, *args: Any, **kwargs: Any) -> None:
    if (recorder := process.current()) and _has_ended_its_engines(recorder):
        process.close()
        start_over()
    if recorder := _join("frontend", config):
        recorder.journal.add_fact("identity", port=identity.http_port())
    ray_actors.offer(identity.deployment_name(config))


def start_over() -> None:
    """In a forked child, or for a script's next engine: the next role opens a journal of its own."""
    process.forget_parent()
    stops.forget_parent()
    membership.members.clear()
    queues.channels.clear()


def _has_ended_its_engines(recorder: Recorder) -> bool:
    """A worker keeps its journal for life, since its GPU writes to it."""
    if "teardown" not in recorder.marks or "worker" in recorder.roles:
        return False
    return not any(child.name.startswith(releases.CHILD_NAMES) for child in multiprocessing.active_children())


def adopt_engine(core: Any, config: Any) -> None:
    if _join("engine", config):
        engine.watch(core)


def adopt_worker(worker: Any, wrapper: Any = None) -> None:
    config = identity.worker_config(worker)
    fields = identity.config_of(config)
    has_ray_graph = hasattr(type(wrapper), releases.RAY_GRAPH_STEP)
    if recorder := _join("worker", config):
        rank = identity.global_rank(identity.first_of(worker, ("scorer_worker.rank", "rank")) or 0, fields)
        recorder.journal.add_fact("identity", rank=rank)
        recorder.enter_phase(Phase.LOADING)
        _list_blind_spots(recorder, fields, has_ray_graph=has_ray_graph)
        with STEPS.guard():
            steps.watch(worker)
            if has_ray_graph:
                steps.watch_ray_graph(worker)


def _adopt_scheduler(core: Any, scheduler: Any) -> None:
    if not hasattr(core, "vllm_config"):  # up to 0.6.3, the engine itself has a VllmConfig's fields
        adopt_engine(core, core)
    engine.watch_scheduler(core, scheduler)
    if recorder := process.current():
        facts = identity.bug_facts_of(getattr(core, "vllm_config", core), scheduler)
        recorder.journal.add_fact("identity", bug_facts=facts)


def _join(role: str, config: Any) -> Recorder | None:
    if recorder := process.join(role):
        name, fields = identity.deployment_name(config), identity.config_of(config)
        recorder.journal.add_fact("identity", deployment=name, config=fields, bug_facts=identity.bug_facts_of(config))
        recorder.journal.add_fact("identity", setup=setup.of(config))
        with STOPS.guard():
            stops.watch_process(recorder)
    return recorder


def _list_blind_spots(recorder: Recorder, config: identity.Config, *, has_ray_graph: bool) -> None:
    is_compiled = config.get("compile_mode") and not config.get("eager")
    applies = {
        Unrecorded.COMPILED_COLLECTIVES: is_compiled,
        Unrecorded.ASYNC_TP: config.get("async_tp"),
        Unrecorded.MICRO_BATCHES: config.get("micro_batches"),
        Unrecorded.KV_TRANSFERS: config.get("kv_connector"),
        Unrecorded.RAY_CHANNELS: has_ray_graph,
    }
    with OPERATIONS.guard():
        for code in (code for code in applies if applies[code]):
            recorder.blind_spot(code, _UNSEEN[code])
