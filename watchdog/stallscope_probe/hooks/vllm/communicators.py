"""The GPU paths that bypass c10d. Under torch.compile they sit behind custom ops, and so still run as Python.

An operation is recorded at the backend that launches it, since each rank chooses its backend for itself, call by call.
None of them blocks the host: each queues a kernel and returns.
"""

import array
import functools
import sys
import zlib
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from stallscope_probe.hooks.torch.c10d import reduce_op
from stallscope_probe.hooks.torch.membership import member_of, members
from stallscope_probe.hooks.vllm import releases
from stallscope_probe.hooks.vllm.releases import DeviceCall
from stallscope_probe.journal.layout import SPLIT_MASK, SPLIT_SHIFT
from stallscope_probe.recording.operation import Record, Shortcut, in_background, operation, transfer, unless_recorded
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import threads
from stallscope_probe.wrapping import argument, wrap


def watch(module: Any, name: str) -> None:
    holder, calls = releases.COMMUNICATORS[module.__name__][name]
    if (communicator := getattr(module, name, None)) is None:
        return
    chooses, transport = name == releases.CHOOSER, releases.TRANSPORTS[name]
    group_of = attrgetter(holder) if chooses else functools.partial(_unless_disabled, holder)
    for method, call in calls.items():
        record = _record(call, transport, group_of)
        if chooses or call.may_decline:  # the chooser's own record stands in for a backend that the table lacks
            wrap(communicator, method, unless_recorded(record, may_decline=call.may_decline))
        else:
            wrap(communicator, method, operation(record, blocks=False, shortcut=_shortcut(call, transport, holder)))


def watch_fused_all_reduce(module: Any) -> None:
    for function, call in releases.FUSED_ALL_REDUCES.items():
        wrap(module, function, operation(_record(call, releases.FLASHINFER, _of_coordinator("_TP")), blocks=False))


def watch_experts(module: Any) -> None:
    kernel = getattr(module, releases.MOE_KERNEL, None)
    for method, call in releases.MOE_CALLS.items():
        wrap(kernel, method, operation(_all_to_all(call), blocks=False))


def sees_experts() -> bool:
    return hasattr(sys.modules.get(releases.MOE_MODULE), releases.MOE_KERNEL)


def _unless_disabled(holder: str, communicator: Any) -> Any:
    return None if getattr(communicator, "disabled", False) else getattr(communicator, holder)


def _of_coordinator(variable: str) -> Callable[[Any], Any]:
    return lambda _: getattr(getattr(sys.modules.get(releases.GROUPS_MODULE), variable, None), "cpu_group", None)


def _all_to_all(call: DeviceCall) -> Record:
    @functools.cache
    def record_for(kind: type, is_dp_ep: bool) -> Record | None:
        for name in (each.__name__ for each in kind.__mro__):
            if name in releases.WITHOUT_OWN_ALL_TO_ALL:
                return None
            if name in releases.ALL_TO_ALL_KERNELS:
                return _record(call, releases.ALL_TO_ALL_KERNELS[name], _of_coordinator("_EP"))
        # Without DP and EP together, a class that the table lacks may only reorder tokens.
        return _record(call, "device", _of_coordinator("_EP")) if is_dp_ep else None

    def record(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        kind: type = type(getattr(args[0], "prepare_finalize", None))
        chosen = record_for(kind, bool(args[0].is_dp_ep))
        return chosen(recorder, args, kwargs) if chosen else None

    return record


def _shortcut(call: DeviceCall, transport: str, holder: str) -> Shortcut | None:
    if call.tensor is None or call.op or call.root or call.sizes:
        return None
    return Shortcut(members, call.kind, _usual_op(call.kind), call.tensor[0], holder, transport, call.gathers)


def _usual_op(kind: str) -> str | None:
    return "SUM" if "reduce" in kind else None


def _split(sizes: Sequence[int]) -> int:
    """A checksum that is never 0, in the bits of an operation's size that hold it."""
    return (zlib.crc32(array.array("q", sizes)) % SPLIT_MASK + 1) << SPLIT_SHIFT


def _record(call: DeviceCall, transport: str, process_group_of: Callable[[Any], Any]) -> Record:
    kind, tensor_at, gathers, op_at, root_at, sizes_at, _ = call
    position, name = tensor_at or (0, "")
    is_transfer, usual_op = kind in ("send", "recv"), _usual_op(kind)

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
            return recorder.operation(group, (kind, transport, None, None, root), 0)
        tensor = args[position] if len(args) > position else kwargs[name]
        op = usual_op if op_at is None else reduce_op((argument(args, kwargs, *op_at),))
        size = tensor.numel() * group.size if gathers else tensor.numel()
        if sizes_at:
            size |= _split(argument(args, kwargs, *sizes_at))
        return recorder.operation(group, (kind, transport, tensor.dtype, op, root), size)

    return record
