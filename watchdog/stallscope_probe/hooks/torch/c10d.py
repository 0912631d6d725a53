"""Every Python caller of torch.distributed ends in a method of ProcessGroup, whatever it imported and when."""

from typing import Any, Final

from stallscope_probe.hooks.torch.membership import leave, member_of, members
from stallscope_probe.journal.layout import WaitKind
from stallscope_probe.recording.lanes import wait_word
from stallscope_probe.recording.operation import Record, Shortcut, in_background, operation, transfer, unwaited
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import OPERATIONS, threads
from stallscope_probe.recording.waiting import waiting
from stallscope_probe.wrapping import after, wrap

# ProcessGroup method: kind, the argument that sizes it (None where sizes may differ), the position of its options.
C10D_COLLECTIVES: Final[dict[str, tuple[str, int | None, int]]] = {
    "allreduce": ("all_reduce", 0, 1),
    "allreduce_coalesced": ("all_reduce", 0, 1),
    "broadcast": ("broadcast", 0, 1),
    "reduce": ("reduce", 0, 1),
    "allgather": ("all_gather", 0, 2),
    "allgather_coalesced": ("all_gather", 0, 2),
    "_allgather_base": ("all_gather", 0, 2),
    "allgather_into_tensor_coalesced": ("all_gather", 0, 2),
    "all_gather_single": ("all_gather", 0, 2),  # torch 2.13
    "all_gather_single_coalesced": ("all_gather", 0, 2),
    "gather": ("gather", 1, 2),  # the output list is empty off the root
    "gather_single": ("gather", 1, 2),  # torch 2.14
    "gather_into_tensor": ("gather", 1, 2),
    "scatter": ("scatter", 0, 2),
    "reduce_scatter": ("reduce_scatter", 1, 2),
    "_reduce_scatter_base": ("reduce_scatter", 1, 2),
    "reduce_scatter_tensor_coalesced": ("reduce_scatter", 1, 2),
    "reduce_scatter_single": ("reduce_scatter", 1, 2),  # torch 2.13
    "reduce_scatter_single_coalesced": ("reduce_scatter", 1, 2),
    "alltoall": ("all_to_all", None, 2),
    "alltoall_base": ("all_to_all", None, 4),
    "all_to_all_single": ("all_to_all", None, 4),  # torch 2.13
    "barrier": ("barrier", None, 0),
    "monitored_barrier": ("monitored_barrier", None, 0),
}

_SEQUENCES = (list, tuple)
_REDUCING = frozenset({"all_reduce", "reduce", "reduce_scatter"})
_ROOTED = frozenset({"broadcast", "reduce", "gather", "scatter"})

_names: dict[int, str] = {}  # asking an op for its name takes a microsecond


def watch(distributed: Any) -> None:
    group = distributed.ProcessGroup
    summing = distributed.AllreduceOptions  # the op's hash is its number, and much quicker to get than its name
    usual = Shortcut(members, "all_reduce", "SUM", 1, options=summing, options_hash=hash(summing().reduceOp))
    for method, (kind, sized, options) in C10D_COLLECTIVES.items():
        shortcut = usual if method == "allreduce" else None
        hook = operation(_collective(kind, sized, options, distributed), returns_work=True, shortcut=shortcut)
        wrap(group, method, hook, required=method == "allreduce")
    wrap(group, "send", operation(_transfer(sends=True), returns_work=True), required=True)
    wrap(group, "recv", operation(_transfer(sends=False), returns_work=True), required=True)
    wrap(group, "shutdown", after(OPERATIONS, leave))
    wrap(distributed.Work, "wait", waiting(OPERATIONS, _wait_of_work, unwaited=unwaited), required=True)
    wrap(distributed, "init_process_group", waiting(OPERATIONS, lambda *_: wait_word(WaitKind.RENDEZVOUS)))


def measure(tensors: Any) -> tuple[Any, int]:
    """The dtype and element count of a tensor, or of lists of them."""
    if not isinstance(tensors, _SEQUENCES):
        return tensors.dtype, tensors.numel()
    dtype, total = None, 0
    for part in tensors:
        dtype, size = measure(part)
        total += size
    return dtype, total


def _collective(kind: str, sized: int | None, options_at: int, distributed: Any) -> Record:
    reduces, rooted = kind in _REDUCING, kind in _ROOTED
    usual_options, usual_op = distributed.AllreduceOptions, distributed.ReduceOp.SUM

    def record(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        group, transport = members.get(id(args[0])) or member_of(recorder, args[0])
        if group is None:
            return 0
        if not threads.current.foreground:
            return in_background(recorder, group)
        # Nearly every call is `allreduce([tensor], options)` with a sum.
        is_usual = type(args[-1]) is usual_options and args[-1].reduceOp == usual_op
        if is_usual and type(tensors := args[1]) is list and len(tensors) == 1:
            return recorder.operation(group, (kind, transport, tensors[0].dtype, "SUM", -1), tensors[0].numel())
        given = (*args[1:], *kwargs.values()) if kwargs else args[1:]
        dtype, size = (None, 0) if sized is None else measure(given[sized])
        rest = given[options_at:]
        form = (kind, transport, dtype, reduce_op(rest) if reduces else None, _root(rest) if rooted else -1)
        return recorder.operation(group, form, size)

    return record


def reduce_op(arguments: tuple[Any, ...]) -> str:
    """From an options object, or from the overloads that take the op itself."""
    for argument in arguments:
        op = getattr(argument, "reduceOp", argument)
        op = getattr(op, "op", op)
        if type(op).__name__ == "RedOpType":
            return _names.get(op.value) or _names.setdefault(op.value, op.name)
    return "SUM"


def _root(arguments: tuple[Any, ...]) -> int:
    return int(getattr(arguments[0], "rootRank", arguments[0])) if arguments else 0


def _transfer(*, sends: bool) -> Record:
    def record(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        group, transport = member_of(recorder, args[0])
        _, _, peer, tag = (*args, *kwargs.values())
        return 0 if group is None else transfer(recorder, group, transport, int(peer), int(tag), sends=sends)

    return record


def _wait_of_work(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    entry = unwaited.pop(id(args[0]), None)
    return entry[1] if entry and entry[0]() is args[0] else 0
