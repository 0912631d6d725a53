"""The V0 engine's GPU worker on a CPU, for vLLM 0.6, which has no platform plugins."""

import functools
import sys
from types import SimpleNamespace

import torch

from nogpu import device


def attention(backend, query, key, value, kv_cache, metadata, *args, **kwargs):
    if kv_cache is None or kv_cache.numel() == 0:
        return torch.zeros_like(query)
    query, key, value = (each.view(len(each), -1, backend.head_size) for each in (query, key, value))
    cache = kv_cache.view(2, -1, backend.num_kv_heads, backend.head_size)
    block = cache.shape[1] // kv_cache.shape[1]
    cache[0, metadata.slot_mapping], cache[1, metadata.slot_mapping] = key, value
    output, starts = torch.empty_like(query), metadata.query_start_loc.tolist()
    for request, length in enumerate(metadata.seq_lens):
        new = slice(starts[request], starts[request + 1])
        keys, values = key[new], value[new]
        if length > len(keys):
            positions = torch.arange(length)
            keys, values = cache[
                :, metadata.block_tables[request][positions // block].long() * block + positions % block
            ]
        output[new] = device.attend(query[new], keys, values, backend.scale)
    return output.flatten(1)


def prepare_torch():
    device.remove_streams()
    original = torch.distributed.gather

    def gather(tensor, gather_list=None, **kwargs):
        """gloo's thread may not write into inference tensors."""
        with torch.inference_mode(False):
            plain = gather_list and [torch.empty(each.shape, dtype=each.dtype) for each in gather_list]
        original(tensor, plain, **kwargs)
        for target, source in zip(gather_list or (), plain or (), strict=True):
            target.copy_(source)

    torch.distributed.gather = gather


def init_device(worker):
    from vllm import distributed
    from vllm.model_executor import set_random_seed

    worker.device, parallel = torch.device("cpu"), worker.parallel_config
    address = worker.distributed_init_method
    distributed.init_distributed_environment(parallel.world_size, worker.rank, address, worker.local_rank, "gloo")
    distributed.ensure_model_parallel_initialized(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
    set_random_seed(worker.model_config.seed)


@functools.cache
def install():
    async def no_grammar(*args):
        return None

    # The server imports outlines for every request, and its dependencies no longer import together.
    outlines = SimpleNamespace(get_outlines_guided_decoding_logits_processor=no_grammar)
    sys.modules["vllm.model_executor.guided_decoding.outlines_decoding"] = outlines
    prepare_torch()
    _put_model_on_cpu()
    _put_groups_on_gloo()


def _put_model_on_cpu():
    from vllm import config, utils
    from vllm.attention import selector
    from vllm.attention.backends.xformers import XFormersImpl
    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.layers.spec_decode_base_sampler import SpecDecodeBaseSampler
    from vllm.worker.cache_engine import CacheEngine
    from vllm.worker.worker import Worker

    def choose_device(self, device="auto"):
        self.device_type, self.device = "cuda", torch.device("cpu")  # the type selects the GPU executor

    config.DeviceConfig.__init__ = choose_device
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm") and "is_pin_memory_available" in vars(module):
            module.is_pin_memory_available = lambda: False
    utils.DeviceMemoryProfiler.current_memory_usage = lambda _: 0
    selector.which_attn_to_use = lambda *_, **__: selector._Backend.XFORMERS
    XFormersImpl.forward = attention
    CustomOp.dispatch_forward = lambda op: op.forward_native
    make_counters, allocate = SpecDecodeBaseSampler.init_gpu_tensors, CacheEngine._allocate_kv_cache
    SpecDecodeBaseSampler.init_gpu_tensors = lambda sampler, *_, **__: make_counters(sampler, "cpu")
    CacheEngine._allocate_kv_cache = lambda engine, blocks, _: allocate(engine, blocks, "cpu")
    Worker.init_device = init_device
    Worker.determine_num_available_blocks = lambda _: (128, 0)


def _put_groups_on_gloo():
    from vllm.distributed.parallel_state import GroupCoordinator
    from vllm.executor import multiproc_gpu_executor

    multiproc_gpu_executor.cuda_device_count_stateless = lambda: 8
    multiproc_gpu_executor.maybe_set_triton_cache_manager = lambda: None
    construct = GroupCoordinator.__init__

    def without_nccl(group, *args, **kwargs):
        construct(group, *args, **{**kwargs, "use_pynccl": False, "use_custom_allreduce": False})

    def all_reduce(group, tensor):
        torch.distributed.all_reduce(tensor, group=group.device_group)  # vLLM would ask IPEX

    GroupCoordinator.__init__, GroupCoordinator._all_reduce_in_place = without_nccl, all_reduce
