"""What vLLM's CPU platform lacks and its GPU platform has: MoE with DP, async scheduling, sleep, and forked workers."""

import os

import torch
import torch.distributed as dist


def _all_gatherv(communicator, tensor, dim=0, sizes=None):
    if isinstance(tensor, list):
        return [_all_gatherv(communicator, each, dim, sizes) for each in tensor]
    sizes = sizes or [len(tensor)] * communicator.world_size
    padded = tensor.new_zeros(max(sizes), *tensor.shape[1:])
    padded[: len(tensor)] = tensor
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded, group=communicator.device_group)
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])


def _reduce_scatterv(communicator, tensor, dim=0, sizes=None):
    total = tensor.clone()
    dist.all_reduce(total, group=communicator.device_group)
    return total.split(sizes or len(total) // communicator.world_size)[communicator.rank_in_group]


def install():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.platforms.cpu import CpuPlatform

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
    CpuPlatform.is_sleep_mode_available = lambda platform: True
    check = CpuPlatform.check_and_update_config.__func__

    def keep_choices(platform, config):
        scheduling, start = config.scheduler_config.async_scheduling, os.environ["VLLM_WORKER_MULTIPROC_METHOD"]
        check(platform, config)
        config.scheduler_config.async_scheduling, os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = scheduling, start

    CpuPlatform.check_and_update_config = classmethod(keep_choices)
