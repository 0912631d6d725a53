"""The GPU paths that bypass c10d. Under torch.compile they sit behind custom ops, and so still run as Python.

They all record the form that c10d would for the same work, since vLLM chooses among them call by call. None of them
blocks the host: each queues a kernel and returns.
"""

import sys
from typing import Any

from stallscope_probe import releases
from stallscope_probe.hooks.groups import argument
from stallscope_probe.hooks.membership import member_of, members
from stallscope_probe.hooks.operation import Record, in_background, operation, transfer
from stallscope_probe.recorder import Recorder
from stallscope_probe.releases import DeviceCall
from stallscope_probe.state import threads
from stallscope_probe.wrapping import wrap


def watch(module: Any, name: str) -> None:
    holder, calls = releases.COMMUNICATORS[module.__name__][name]
    if communicator := getattr(module, name, None):
        for method, call in calls.items():
            wrap(communicator, method, operation(_method(holder, call), blocks=False))


def watch_fused_all_reduce(module: Any) -> None:
    for function, call in releases.FUSED_ALL_REDUCES.items():
        wrap(module, function, operation(_in_group("_TP", call), blocks=False))


def watch_experts(module: Any) -> None:
    kernel = getattr(module, releases.MOE_KERNEL, None)
    for method, call in releases.MOE_CALLS.items():
        wrap(kernel, method, operation(_across_replicas(_in_group("_EP", call)), blocks=False))


def sees_experts() -> bool:
    return hasattr(sys.modules.get(releases.MOE_MODULE), releases.MOE_KERNEL)


def _method(holder: str, call: DeviceCall) -> Record:
    def record(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        if getattr(args[0], "disabled", False):
            return None
        return _issue(recorder, getattr(args[0], holder), call, args, kwargs)

    return record


def _in_group(variable: str, call: DeviceCall) -> Record:
    def record(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        coordinator = getattr(sys.modules.get("vllm.distributed.parallel_state"), variable, None)
        return None if coordinator is None else _issue(recorder, coordinator.cpu_group, call, args, kwargs)

    return record


def _across_replicas(record: Record) -> Record:
    """Without DP and EP together, the same two methods only reorder tokens."""
    return lambda recorder, args, kwargs: record(recorder, args, kwargs) if args[0].is_dp_ep else None


def _issue(
    recorder: Recorder, process_group: Any, call: DeviceCall, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> int | None:
    member = members.get(id(process_group))
    if member is None:
        if not hasattr(process_group, "size"):  # a stateless group, as for weight sync, whose members are not all vLLM
            return None
        member = member_of(recorder, process_group)
    if (group := member[0]) is None:
        return 0
    kind, tensor_at, gathers, op_at, root_at = call
    root = int(argument(args, kwargs, *root_at, 0)) if root_at else -1
    if kind in ("send", "recv"):
        return transfer(recorder, group, "device", root, 0, sends=kind == "send")
    if not threads.current.foreground:
        return in_background(recorder, group)
    if tensor_at is None:
        return recorder.operation(group, (kind, "device", None, None, root), 0)
    tensor = args[tensor_at[0]] if len(args) > tensor_at[0] else kwargs[tensor_at[1]]
    op = argument(args, kwargs, *op_at, "SUM") if op_at else "SUM" if "reduce" in kind else None
    size = tensor.numel() * group.size if gathers else tensor.numel()
    return recorder.operation(group, (kind, "device", tensor.dtype, getattr(op, "op", op), root), size)
