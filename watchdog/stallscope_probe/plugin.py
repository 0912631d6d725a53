"""Connects each hook to the module that it watches."""

import functools
import os
from collections.abc import Callable
from typing import Any

from stallscope_probe import rescues
from stallscope_probe.hooks.torch import c10d, graphs
from stallscope_probe.hooks.vllm import (
    communicators,
    early_start,
    groups,
    hand_overs,
    outcomes,
    own_kernels,
    process,
    queues,
    ray_actors,
    releases,
    roles,
    rpcs,
    stops,
)
from stallscope_probe.imports import when_imported
from stallscope_probe.patches import rollout
from stallscope_probe.recording import call_sites
from stallscope_probe.recording.state import NOTES, OPERATIONS, QUEUES, REQUESTS, SCHEDULER, STEPS, STOPS, Switch


@functools.cache
def install() -> None:
    if process.stays_out_of_snapshot() or process.stays_out_of_preload():
        return
    with STOPS.guard():
        ray_actors.accept()
    process.claim_launch()
    call_sites.add_plumbing(releases.PLUMBING, but_not=releases.CALLERS_AMONG_PLUMBING)
    os.register_at_fork(after_in_child=_after_fork)  # vLLM does not call plugins again in a forked child
    _watch(OPERATIONS, "torch.distributed", c10d.watch)
    _watch(OPERATIONS, releases.GROUPS_MODULE, groups.watch_coordinator)
    _watch(OPERATIONS, releases.CPU_ALL_REDUCE_MODULE, groups.watch_cpu_all_reduce)
    _watch(OPERATIONS, releases.CPU_COMMUNICATOR_MODULE, groups.watch_cpu_shared_memory)
    _watch(OPERATIONS, "torch.cuda.graphs", graphs.watch)
    _watch(OPERATIONS, releases.FUSED_MODULE, communicators.watch_fused_all_reduce)
    _watch(OPERATIONS, releases.MOE_MODULE, communicators.watch_experts)
    _watch(NOTES, releases.SYMMETRIC_MEMORY_MODULE, own_kernels.watch_symmetric_memory)
    for module, classes in releases.COMMUNICATORS.items():
        for name in classes:
            _watch(OPERATIONS, module, functools.partial(communicators.watch, name=name))
    _watch(QUEUES, releases.QUEUE_MODULE, queues.watch_queue)
    _watch(QUEUES, releases.REPLIES_MODULE, queues.watch_replies)
    _watch(STOPS, releases.FRONT_END_MODULE, roles.watch_front_end)
    _watch(STOPS, releases.FRONT_END_MODULE, early_start.watch_config)
    _watch(STOPS, releases.RUST_FRONT_END_MODULE, hand_overs.watch_rust_front_end)
    _watch(REQUESTS, releases.CLIENT_MODULE, hand_overs.watch_client)
    _watch(REQUESTS, releases.HTTP_SERVER_MODULE, hand_overs.watch_http_server)
    _watch(REQUESTS, releases.HTTP_SERVER_MODULE, outcomes.watch_http_server)
    _watch(REQUESTS, releases.OUTPUT_PROCESSOR_MODULE, outcomes.watch_output_processor)
    _watch(REQUESTS, releases.COORDINATOR_MODULE, hand_overs.watch_coordinator)
    _watch(STOPS, releases.RAY_VARIABLES_MODULE, ray_actors.watch_copied_variables)
    for module in releases.RUN_METHOD_MODULES:
        _watch(STEPS, module, rpcs.watch_direct_calls)
    for module, hook in rollout.watched_modules().items():
        _watch(STEPS, module, hook)
    for module in releases.WORKER_WRAPPERS:
        _watch(STEPS, module, functools.partial(roles.watch_worker_wrapper, adopt=_adopt_worker))
    for module, name in releases.ENGINES.items():
        _watch(SCHEDULER, module, functools.partial(roles.watch_engine, name=name, then=rollout.adopt_engine))
    for module, (name, method) in releases.LATE_LOOPS.items():
        _watch(STOPS, module, functools.partial(stops.watch_late_loop, name=name, method=method))
    for module, paths in releases.TEARDOWNS.items():
        _watch(STOPS, module, functools.partial(stops.watch_teardowns, paths=paths))
    if rescues():
        from stallscope_probe import rescue

        rescue.install()
    with STOPS.guard():
        early_start.open_for_vllm_serve()


def _watch(switch: Switch, module: str, hook: Callable[[Any], None]) -> None:
    when_imported(module, switch.guard()(hook))


def _adopt_worker(wrapper: Any, worker: Any) -> None:
    with STEPS.guard():
        roles.adopt_worker(worker, wrapper)
    rollout.adopt_worker(worker)


def _after_fork() -> None:
    with STOPS.guard():
        roles.start_over()
