"""Injects one fault into one rank of a running vLLM, when a test writes $FAULT_FOLDER/order.

The order is JSON: the fault, the rank, and how many of the chances to commit it to let pass first. The time at
which it strikes is written to $FAULT_FOLDER/struck.
"""

import functools
import json
import os
import signal
import time
from pathlib import Path

import torch

_passed = 0


def _is_due(*faults):
    global _passed  # noqa: PLW0603
    path = Path(os.environ["FAULT_FOLDER"], "order")
    try:
        order = json.loads(path.read_text())
    except FileNotFoundError:
        return None
    if order["fault"] not in faults or order["rank"] != torch.distributed.get_rank():
        return None
    _passed += 1
    if _passed <= order["after"]:
        return None
    _passed = 0
    path.unlink()
    path.with_name("struck").write_text(str(time.time()))
    return order["fault"]


def _in_all_reduce(all_reduce, group, tensor):
    match _is_due("skip_all_reduce", "wrong_size", "wrong_dtype", "raise", "sigkill", "sigstop", "break_probe"):
        case "skip_all_reduce":
            return tensor
        case "wrong_size":
            return all_reduce(group, torch.cat([tensor, tensor]))[: len(tensor)]
        case "wrong_dtype":
            same_width = {torch.float32: torch.int32, torch.bfloat16: torch.float16}[tensor.dtype]
            all_reduce(group, tensor.view(same_width).clone())
            return tensor
        case "raise":
            raise ArithmeticError("SECRET-IN-A-MESSAGE")
        case "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "sigstop":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "break_probe":
            from stallscope_probe import recorder

            recorder.locate = None
    return all_reduce(group, tensor)


def _in_all_gather(all_gather, group, tensor, dim=-1):
    if _is_due("skip_gather"):
        return torch.cat([tensor] * group.world_size, dim)
    return all_gather(group, tensor, dim)


def _in_dummy_batch(execute, worker):
    return None if _is_due("skip_dummy_step") else execute(worker)


def _around(owner, name, fault):
    original = getattr(owner, name)

    @functools.wraps(original)
    def faulty(*args, **kwargs):
        return fault(original, *args, **kwargs)

    # As part of vLLM's plumbing, so that call sites are the model's, as they would be for a real bug.
    for function in (faulty, fault):
        function.__code__ = function.__code__.replace(co_filename="/vllm/distributed/injected_fault.py")
    setattr(owner, name, faulty)


@functools.cache
def install():
    if "FAULT_FOLDER" not in os.environ:
        return
    from vllm.distributed.parallel_state import GroupCoordinator
    from vllm.v1.worker.gpu_worker import Worker

    _around(GroupCoordinator, "all_reduce", _in_all_reduce)
    _around(GroupCoordinator, "all_gather", _in_all_gather)
    _around(Worker, "execute_dummy_batch", _in_dummy_batch)
