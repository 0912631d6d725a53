"""vLLM's all-reduce backends turn themselves off without their kernels. This turns them on, with kernels that log."""

import contextlib
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch


def install(device, group):
    """Returns a function that leaves one backend on, besides PyNccl, which takes what that one declines."""

    def kernel(backend, tensor):
        device.launch(f"tp all_reduce {backend} count={tensor.numel()} dtype={tensor.dtype}")
        return tensor.clone()

    communicator, shared = group.device_communicator, {"group": group.cpu_group, "world_size": 2, "rank": group.rank}
    backends = {
        "custom": _custom(communicator, kernel, shared),
        "symm": _symmetric_memory(communicator, kernel, shared),
    }
    with contextlib.suppress(ImportError):
        backends["flashinfer"] = _flashinfer(communicator, kernel, shared)

    def choose(name):
        for each, backend in backends.items():
            backend.disabled = each != name

    return choose


def _custom(communicator, kernel, shared):
    from vllm import _custom_ops as ops

    ops.all_reduce = lambda _, tensor, *rest: kernel("custom", tensor)
    ops.get_graph_buffer_ipc_meta, ops.register_graph_buffers = lambda _: ([], []), lambda *args: None
    vars(communicator.ca_comm).update(shared, max_size=8 << 20, buffer_ptrs=[0, 0], _ptr=0)
    return communicator.ca_comm


def _symmetric_memory(communicator, kernel, shared):
    from vllm.distributed.device_communicators.symm_mem import SymmMemCommunicator

    torch.ops.symm_mem.two_shot_all_reduce_ = lambda tensor, *rest: kernel("symm", tensor)
    backend = communicator.symm_mem_comm = object.__new__(SymmMemCommunicator)
    vars(backend).update(shared, dtype=torch.float32, max_size=4096, buffer=torch.zeros(1024), force_multimem=False)
    return backend


def _flashinfer(communicator, kernel, shared):
    from vllm.distributed.device_communicators import flashinfer_all_reduce as module

    module.get_fi_ar_workspace = MagicMock()
    module.flashinfer_comm = SimpleNamespace(
        allreduce_fusion=lambda input, **rest: kernel("flashinfer", input), AllReduceFusionPattern=MagicMock()
    )
    backend = communicator.fi_ar_comm = object.__new__(module.FlashInferAllReduce)
    vars(backend).update(shared, max_num_tokens=64, should_use_fi_ar=torch.Tensor.is_contiguous)
    return backend
