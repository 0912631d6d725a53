"""Connects each hook to the module that it watches."""

import functools
import os
from collections.abc import Callable
from typing import Any

from stallscope_probe import process, releases, roles
from stallscope_probe.hooks import c10d, communicators, engine, graphs, groups, membership, queues, stops
from stallscope_probe.imports import when_imported
from stallscope_probe.patches import medusa_tp, rollout
from stallscope_probe.state import OPERATIONS, QUEUES, SCHEDULER, STEPS, STOPS, Switch
from stallscope_probe.wrapping import after, on_assignment, wrap


@functools.cache
def install() -> None:
    process.claim_launch()
    os.register_at_fork(after_in_child=_after_fork)  # vLLM does not call plugins again in a forked child
    _watch(OPERATIONS, "torch.distributed", c10d.watch)
    _watch(OPERATIONS, "vllm.distributed.parallel_state", groups.watch_coordinator)
    _watch(OPERATIONS, "vllm.distributed.utils", groups.watch_cpu_all_reduce)
    _watch(OPERATIONS, "vllm.distributed.device_communicators.cpu_communicator", groups.watch_cpu_shared_memory)
    _watch(OPERATIONS, "torch.cuda.graphs", graphs.watch)
    _watch(OPERATIONS, "flashinfer.comm", communicators.watch_fused_all_reduce)
    _watch(OPERATIONS, releases.MOE_MODULE, communicators.watch_experts)
    for module, classes in releases.COMMUNICATORS.items():
        for name in classes:
            _watch(OPERATIONS, module, functools.partial(communicators.watch, name=name))
    _watch(QUEUES, "vllm.distributed.device_communicators.shm_broadcast", queues.watch_queue)
    _watch(QUEUES, "vllm.v1.executor.multiproc_executor", queues.watch_replies)
    _watch(STOPS, "vllm.engine.arg_utils", _watch_front_end)
    _watch(STEPS, medusa_tp.MODULE, medusa_tp.watch)
    for module in releases.WORKER_WRAPPERS:
        _watch(STEPS, module, _watch_worker_wrapper)
    for module, name in releases.ENGINES.items():
        _watch(SCHEDULER, module, functools.partial(_watch_engine, name=name))
    for module, (name, method) in releases.LATE_LOOPS.items():
        _watch(STOPS, module, functools.partial(stops.watch_late_loop, name=name, method=method))
    for module, paths in releases.TEARDOWNS.items():
        _watch(STOPS, module, functools.partial(stops.watch_teardowns, paths=paths))


def _watch(switch: Switch, module: str, hook: Callable[[Any], None]) -> None:
    when_imported(module, switch.guard()(hook))


def _watch_front_end(module: Any) -> None:
    wrap(module.EngineArgs, "create_engine_config", after(STOPS, roles.adopt_front_end))


def _watch_worker_wrapper(module: Any) -> None:
    if wrapper := getattr(module, "WorkerWrapperBase", None):
        on_assignment(STEPS, wrapper, {"worker": _adopt_worker})


def _adopt_worker(_wrapper: Any, worker: Any) -> None:
    with STEPS.guard():
        roles.adopt_worker(worker)
    rollout.adopt(worker)


def _watch_engine(module: Any, name: str) -> None:
    core = getattr(module, name)
    if core.__module__ == module.__name__:
        actions: dict[str, Callable[[Any, Any], None]] = {
            "vllm_config": roles.adopt_engine,
            "scheduler": _adopt_scheduler,
            "dp_group": engine.watch_dp_group,
        }
        on_assignment(SCHEDULER, core, actions)


def _adopt_scheduler(core: Any, scheduler: Any) -> None:
    if not hasattr(core, "vllm_config"):  # V0 to 0.6.3 carries the parts of one
        roles.adopt_engine(core, core)
    engine.watch_scheduler(core, scheduler)


def _after_fork() -> None:
    with STOPS.guard():
        process.forget_parent()
        stops.forget_parent()
        membership.members.clear()
        queues.channels.clear()
