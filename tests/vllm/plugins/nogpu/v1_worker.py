"""vLLM's own GPU worker and model runner on CPU tensors. Its Triton kernels run in Triton's interpreter."""

import torch
from vllm.v1.attention.backends.tree_attn import TreeAttentionImpl
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl, TritonAttentionMetadata
from vllm.v1.utils import CpuGpuBuffer
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from nogpu import device


def _attention(backend, layer, query, key, value, kv_cache, metadata, output=None, **kwargs):
    output.zero_()
    if metadata is None:
        return output
    cache = kv_cache if kv_cache.shape[1] == 2 else kv_cache.transpose(0, 1)  # as [block, key or value, ...]
    block = cache.shape[2]
    kept = (metadata.slot_mapping >= 0).nonzero()[:, 0]
    slots = metadata.slot_mapping[kept]
    cache[slots // block, 0, slots % block], cache[slots // block, 1, slots % block] = key[kept], value[kept]
    starts = metadata.query_start_loc.tolist()
    for request, length in enumerate(metadata.seq_lens.tolist()):
        new = slice(starts[request], starts[request + 1])
        if length and new.stop > new.start:
            positions = torch.arange(length)
            blocks = metadata.block_table[request][positions // block].long()
            keys, values = cache[blocks, :, positions % block].unbind(1)
            output[new] = device.attend(query[new], keys, values, backend.scale)
    return output


def _separate_copies(construct):
    def construct_apart(buffer, *args, **kwargs):
        construct(buffer, *args, **kwargs)
        buffer.gpu = buffer.gpu.clone()  # .to("cpu") aliases, and the drafter increments both sides

    return construct_apart


class NoGpuWorker(gpu_worker.Worker):
    def init_device(self):
        device.remove_streams()
        torch.cuda.get_device_properties = device.Absent
        torch.Event = torch.cuda.Event = device.LateEvent
        CpuGpuBuffer.__init__ = _separate_copies(CpuGpuBuffer.__init__)
        TritonAttentionImpl.forward = TreeAttentionImpl.forward = _attention
        gpu_worker.kernel_warmup = lambda worker: None

        self.device = torch.device("cpu")
        place = (self.rank, self.distributed_init_method, self.local_rank)
        gpu_worker.init_worker_distributed_environment(self.vllm_config, *place, "gloo")
        gpu_worker.set_random_seed(self.model_config.seed)
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)
        drafter = getattr(self.model_runner, "drafter", None)
        if getattr(drafter, "allowed_attn_types", None):  # 0.10.2 allows Triton's metadata on ROCm alone
            drafter.allowed_attn_types += (TritonAttentionMetadata,)

    def determine_available_memory(self):
        self.model_runner.profile_run()
        return 16 << 20
