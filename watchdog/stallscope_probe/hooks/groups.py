"""vLLM's GroupCoordinator, and the collectives of vLLM's own that are not one c10d call."""

from typing import Any

from stallscope_probe.hooks import membership
from stallscope_probe.hooks.operation import Record, in_background, operation
from stallscope_probe.recorder import Recorder
from stallscope_probe.state import OPERATIONS, threads
from stallscope_probe.wrapping import Function, wrap, wrap_everywhere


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


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def _constructor(original: Function) -> Function:
    def hooked(coordinator: Any, *args: Any, **kwargs: Any) -> None:
        outer, membership.building.coordinator = membership.building.coordinator, coordinator
        try:
            original(coordinator, *args, **kwargs)
        finally:
            membership.building.coordinator = outer
        if recorder := OPERATIONS.recorder:
            with OPERATIONS.guard():
                membership.add_coordinator(recorder, coordinator)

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
