"""Notices when a process becomes a front end, an engine or a worker, and hooks what that role needs."""

from typing import Any

from stallscope_probe import identity, process
from stallscope_probe.hooks import engine, steps, stops
from stallscope_probe.journal.layout import Phase
from stallscope_probe.recorder import Recorder
from stallscope_probe.state import OPERATIONS, STEPS, STOPS


def adopt_front_end(config: Any, *args: Any, **kwargs: Any) -> None:
    _join("frontend", config)


def adopt_engine(core: Any, config: Any) -> None:
    if _join("engine", config):
        engine.watch(core)


def adopt_worker(worker: Any) -> None:
    config = identity.worker_config(worker)
    fields = identity.config_of(config)
    if recorder := _join("worker", config):
        rank = identity.global_rank(identity.first_of(worker, ("scorer_worker.rank", "rank")) or 0, fields)
        recorder.journal.add_fact("identity", rank=rank)
        recorder.enter_phase(Phase.LOADING)
        _list_blind_spots(recorder, fields)
        with STEPS.guard():
            steps.watch(worker)


def _join(role: str, config: Any) -> Recorder | None:
    if recorder := process.join(role):
        name, fields = identity.deployment_name(config), identity.config_of(config)
        recorder.journal.add_fact("identity", deployment=name, config=fields)
        with STOPS.guard():
            stops.watch_process(recorder)
    return recorder


def _list_blind_spots(recorder: Recorder, config: identity.Config) -> None:
    unseen = {
        "collectives that torch.compile inlines or fuses never pass through Python": config.get("compile_mode")
        and not config.get("eager"),
        "the symmetric-memory collectives of async TP are not tracked": config.get("async_tp"),
        "collectives of micro-batch threads are counted but not compared": config.get("micro_batches"),
        "KV transfers are not tracked": config.get("kv_connector"),
        "waits in Ray's channels are not tracked": config.get("executor") == "ray",
    }
    with OPERATIONS.guard():
        for text in (text for text, applies in unseen.items() if applies):
            recorder.journal.add_fact("blind_spot", text=text)
