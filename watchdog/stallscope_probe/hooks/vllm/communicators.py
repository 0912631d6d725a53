"""The GPU paths that bypass c10d. Under torch.compile they sit behind custom ops, and so still run as Python.

They all record the form that c10d would for the same work, since vLLM chooses among them call by call. None of them
blocks the host: each queues a kernel and returns.
"""

import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from stallscope_probe.hooks.torch.c10d import reduce_op
from stallscope_probe.hooks.torch.membership import member_of, members
from stallscope_probe.hooks.vllm import releases
from stallscope_probe.hooks.vllm.releases import DeviceCall
from stallscope_probe.recording.operation import Record, in_background, operation, transfer
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import threads
from stallscope_probe.wrapping import argument, wrap


def watch(module: Any, name: str) -> None:
    holder, calls = releases.COMMUNICATORS[module.__name__][name]
    if communicator := getattr(module, name, None):
        # A CudaCommunicator always does its work. The other two may be disabled, and leave it to c10d.
        group_of = attrgetter(holder) if name == "CudaCommunicator" else partial(_unless_disabled, holder)
        for method, call in calls.items():
            wrap(communicator, method, operation(_record(call, group_of), blocks=False))


def watch_fused_all_reduce(module: Any) -> None:
    for function, call in releases.FUSED_ALL_REDUCES.items():
        wrap(module, function, operation(_record(call, _of_coordinator("_TP")), blocks=False))


def watch_experts(module: Any) -> None:
    kernel = getattr(module, releases.MOE_KERNEL, None)
    for method, call in releases.MOE_CALLS.items():
        wrap(kernel, method, operation(_across_replicas(_record(call, _of_coordinator("_EP"))), blocks=False))


def sees_experts() -> bool:
    return hasattr(sys.modules.get(releases.MOE_MODULE), releases.MOE_KERNEL)


def _unless_disabled(holder: str, communicator: Any) -> Any:
    return None if getattr(communicator, "disabled", False) else getattr(communicator, holder)


def _across_replicas(record: Record) -> Record:
    """Without DP and EP together, the same two methods only reorder tokens."""
    return lambda recorder, args, kwargs: record(recorder, args, kwargs) if args[0].is_dp_ep else None


def _of_coordinator(variable: str) -> Callable[[Any], Any]:
    return lambda _: getattr(getattr(sys.modules.get(releases.GROUPS_MODULE), variable, None), "cpu_group", None)


def _record(call: DeviceCall, process_group_of: Callable[[Any], Any]) -> Record:
    kind, tensor_at, gathers, op_at, root_at = call
    position, name = tensor_at or (0, "")
    is_transfer, usual_op = kind in ("send", "recv"), "SUM" if "reduce" in kind else None

    def record(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        process_group = process_group_of(args[0] if args else None)
        member = members.get(id(process_group))
        if member is None:
            # A stateless group, as for weight sync, has members that are not vLLM.
            if not hasattr(process_group, "size"):
                if process_group is not None:
                    recorder.outside_operation()
                return None
            member = member_of(recorder, process_group)
        if (group := member[0]) is None:
            return 0
        root = int(argument(args, kwargs, *root_at, 0)) if root_at else -1
        if is_transfer:
            return transfer(recorder, group, "device", root, 0, sends=kind == "send")
        if not threads.current.foreground:
            return in_background(recorder, group)
        if tensor_at is None:
            return recorder.operation(group, (kind, "device", None, None, root), 0)
        tensor = args[position] if len(args) > position else kwargs[name]
        op = usual_op if op_at is None else reduce_op((argument(args, kwargs, *op_at),))
        size = tensor.numel() * group.size if gathers else tensor.numel()
        return recorder.operation(group, (kind, "device", tensor.dtype, op, root), size)

    return record
