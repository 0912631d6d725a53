"""vLLM's GroupCoordinator, and the collectives of vLLM's own that are not one c10d call."""

from functools import partial
from typing import Any

from stallscope_probe.hooks.torch import membership
from stallscope_probe.recording.operation import Record, in_background, operation
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import OPERATIONS, Function, threads
from stallscope_probe.wrapping import argument, wrap, wrap_everywhere


def watch_coordinator(module: Any) -> None:
    coordinator = module.GroupCoordinator
    wrap(coordinator, "__init__", _constructor)
    wrap(coordinator, "broadcast_object", operation(_broadcast_object))


def watch_cpu_all_reduce(module: Any) -> None:
    """The per-step DP sync of recent releases, which is made of raw sends and receives."""
    wrap_everywhere(module, "cpu_all_reduce_", operation(_cpu_all_reduce))


def watch_cpu_shared_memory(module: Any) -> None:
    """The CPU build's TP collectives, which bypass c10d."""
    if shared := getattr(module, "_CPUSHMDistributed", None):
        for method, kind in (("all_reduce",) * 2, ("gather",) * 2, ("all_gather_into_tensor", "all_gather")):
            wrap(shared, method, operation(_shared_memory(kind)))


def issue(recorder: Recorder, process_group: Any, kind: str, transport: str, tensor: Any, root: int = -1) -> int:
    """Records a collective on one tensor, or on none where sizes may differ."""
    group, _ = membership.members.get(id(process_group)) or membership.member_of(recorder, process_group)
    if group is None:
        return 0
    if not threads.current.foreground:
        return in_background(recorder, group)
    dtype, size = (None, 0) if tensor is None else (tensor.dtype, tensor.numel())
    return recorder.operation(group, (kind, transport, dtype, None, root), size)


def add_coordinator(recorder: Recorder, coordinator: Any) -> None:
    name_in_v0 = "tp" if getattr(coordinator, "mq_broadcaster", None) else "group"
    name = str(getattr(coordinator, "unique_name", None) or name_in_v0).removesuffix(":0")
    membership.add_pair(recorder, coordinator.cpu_group, coordinator.device_group, name)


def _claim(coordinator: Any, recorder: Recorder, process_group: Any) -> None:
    if any(process_group is getattr(coordinator, name, None) for name in ("cpu_group", "device_group")):
        add_coordinator(recorder, coordinator)


def _constructor(original: Function) -> Function:
    def hooked(coordinator: Any, *args: Any, **kwargs: Any) -> None:
        outer, membership.building.claim = membership.building.claim, partial(_claim, coordinator)
        try:
            original(coordinator, *args, **kwargs)
        finally:
            membership.building.claim = outer
        if recorder := OPERATIONS.recorder:
            with OPERATIONS.guard():
                add_coordinator(recorder, coordinator)

    return hooked


def _broadcast_object(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    return issue(recorder, args[0].cpu_group, "broadcast_object", "queue", None, argument(args, kwargs, 2, "src", 0))


def _cpu_all_reduce(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    tensor, group = argument(args, kwargs, 0, "tensor"), argument(args, kwargs, 1, "group")
    return issue(recorder, group, "all_reduce", "cpu-pairs", tensor)


def _shared_memory(kind: str) -> Record:
    def record(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        return issue(recorder, args[0].communicator.cpu_group, kind, "shm", args[1])

    return record
