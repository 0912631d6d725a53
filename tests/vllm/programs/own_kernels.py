"""Prints the blind spots that each use of peers' memory adds. The calls themselves fail, for want of a GPU."""

import contextlib
import importlib
import json
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
import torch.distributed._symmetric_memory as symm_mem

from stallscope_probe import register
from stallscope_probe.hooks.vllm import own_kernels, process


def added_by(action):
    with mock.patch.object(type(recorder.journal), "add_fact") as add_fact:
        with contextlib.suppress(RuntimeError, ValueError, AssertionError, KeyError):
            action()
        own_kernels.list_in_use(recorder, worker)
    return [call.kwargs["text"] for call in add_fact.call_args_list]


def rendezvous_from(file):
    exec(compile("symm_mem.rendezvous(torch.zeros(1), 'tp')", file, "exec"))


def usual():
    for name in ("gpu_worker", "gpu.model_runner"):
        importlib.import_module(f"vllm.v1.worker.{name}")
    importlib.import_module("vllm.model_executor.models.llama")
    importlib.import_module("vllm.distributed.pp_transport.copy_engine")  # with PP, even where it then takes NCCL
    rendezvous_from("/vllm/distributed/device_communicators/symm_mem.py")


def fused_gather():
    from vllm.models.common.ops import sequence_parallel

    # torch registers the op for CUDA alone, where it runs this function.
    def on_cuda(*args, group_name, **kwargs):
        return symm_mem.get_symm_mem_workspace(group_name, 1)

    on_cuda.__code__ = on_cuda.__code__.replace(co_filename=symm_mem.__file__)
    torch.ops.symm_mem.fused_all_gather_matmul = on_cuda
    sequence_parallel.get_tp_group = lambda: SimpleNamespace(device_group=SimpleNamespace(group_name="tp"))
    sequence_parallel.sp_all_gather_matmul(torch.zeros(2, 2), torch.zeros(2, 2))


def model_with_kernels():
    sys.modules["vllm.models.muse_spark.nvidia.model"] = ModuleType("model")


def copy_engines():
    del sys.modules["vllm.models.muse_spark.nvidia.model"]
    worker._pp_transport = object()


register()
recorder, worker = process.join("worker"), SimpleNamespace(_pp_transport=None)
actions = (
    usual,
    fused_gather,
    lambda: rendezvous_from("/vllm/third_party/deep_gemm/mega/__init__.py"),
    model_with_kernels,
    copy_engines,
)
print(json.dumps([added_by(action) for action in actions]))
