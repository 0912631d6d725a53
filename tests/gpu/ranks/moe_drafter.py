"""One DP rank of vLLM's EAGLE drafter, under CUDA graphs, on the stand-in GPU. It takes a folder and the models.

The drafter, the forward context, the graph wrapper and the communicators are vLLM's. The draft model is one layer that
dispatches and combines its tokens as vLLM's MoE layer does. Each case writes its kernel log into a folder of its own.
"""

import contextlib
import ctypes
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import stand_in
import torch
from vllm.compilation import cuda_graph
from vllm.config import CompilationMode, CUDAGraphMode, set_current_vllm_config
from vllm.distributed import get_ep_group, parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoE
from vllm.platforms import current_platform
from vllm.v1.spec_decode.eagle import EagleProposer
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from stallscope_probe.patches import eagle_dp_dummy_run

GRAPH_SIZES = [1, 2, 4, 8, 16]
# The requests on each rank in each step. A rank without any makes a dummy run.
STEPS = [(1, 0), (0, 3), (4, 1), (2, 2), (8, 0), (3, 4)]
TOKENS_OF_A_REQUEST = 4


class Experts(FusedMoE):
    def __init__(self):
        torch.nn.Module.__init__(self)

    def forward(self, hidden_states):
        with get_forward_context().dp_metadata.sp_local_sizes(1):
            gathered, _ = get_ep_group().dispatch(hidden_states, hidden_states[:, :4].contiguous())
            return get_ep_group().combine(gathered)


class DraftModel(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.experts = Experts()
        self.piece = cuda_graph.CUDAGraphWrapper(self.experts.forward, config, CUDAGraphMode.PIECEWISE)

    def forward(self, hidden_states, **others):
        self.piece(hidden_states)
        return hidden_states, hidden_states

    def compute_logits(self, hidden_states):
        return hidden_states


def install_stand_in(rank, folder):
    device = stand_in.Device(rank, folder)
    device.abandoned.set()  # ranks that would hang run on, so that their whole logs can be compared

    class Graph:
        def replay(self):
            for work in self.work:
                device.launch(work)

    @contextlib.contextmanager
    def capture(graph, pool):
        device.capture = graph.work = []
        yield
        device.capture = None

    @ctypes.CFUNCTYPE(None, ctypes.c_long, ctypes.c_char_p, ctypes.c_size_t, *[ctypes.c_int] * 3)
    def on_kernel(comm, name, count, dtype, op, root):
        device.launch(f"{comm} {name.decode()} {count=} {root=}")

    device.callback = on_kernel
    ctypes.CDLL(os.environ["VLLM_NCCL_SO_PATH"]).stand_in_on_kernel(on_kernel)
    torch.cuda.CUDAGraph, torch.cuda.graph, torch.cuda.device = Graph, capture, contextlib.nullcontext
    cuda_graph.weak_ref_tensors = lambda tensors: tensors
    stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    platform, communicator = type(current_platform), "vllm.distributed.device_communicators.cuda_communicator"
    platform.current_stream, platform.graph_pool_handle = staticmethod(lambda: stream), staticmethod(lambda: (0, 1))
    platform.get_device_communicator_cls = staticmethod(lambda: f"{communicator}.CudaCommunicator")
    platform.is_out_of_tree = staticmethod(lambda: False)  # so that a group's device is plain "cpu"
    return device


def configure(rank, models):
    drafter = {"method": "eagle", "model": f"{models}/eagle", "num_speculative_tokens": 3}
    limits = {"max_model_len": 64, "max_num_batched_tokens": 128, "max_num_seqs": 8, "swap_space": 0}
    config = EngineArgs(f"{models}/llama", dtype="float32", speculative_config=drafter, **limits).create_engine_config()
    parallel, compilation = config.parallel_config, config.compilation_config
    parallel.data_parallel_size, parallel.data_parallel_rank = 2, rank
    parallel.disable_nccl_for_dp_synchronization = True  # the stand-in NCCL moves no data
    compilation.mode, compilation.cudagraph_mode = CompilationMode.VLLM_COMPILE, CUDAGraphMode.PIECEWISE
    compilation.cudagraph_capture_sizes, compilation.max_cudagraph_capture_size = GRAPH_SIZES, GRAPH_SIZES[-1]
    compilation.post_init_cudagraph_sizes()
    return config


def propose(drafter, requests):
    tokens = requests * TOKENS_OF_A_REQUEST
    lengths = torch.full((requests,), TOKENS_OF_A_REQUEST)
    batch = SimpleNamespace(query_start_loc=torch.arange(0, tokens + 1, TOKENS_OF_A_REQUEST), seq_lens=lengths)
    batch.seq_lens_cpu, batch.block_table_tensor = lengths.clone(), torch.ones(requests, 4, dtype=torch.int64)
    token_ids, positions = torch.ones(tokens, dtype=torch.int32), torch.arange(tokens) % TOKENS_OF_A_REQUEST
    hidden_states = torch.zeros(tokens, drafter.hidden_size)
    drafter.propose(token_ids, positions, hidden_states, token_ids[:requests], None, batch, None)


def main(folder, models):
    rank = int(os.environ["RANK"])
    device, config = install_stand_in(rank, folder), configure(rank, models)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    parallel_state._WORLD = parallel_state.init_world_group([0, 1], rank, "gloo")
    with set_current_vllm_config(config):
        parallel_state.initialize_model_parallel(backend="gloo")
    for tokens in (1, 3):
        for case in ("with-graphs", "patched"):
            config.speculative_config.num_speculative_tokens = tokens
            drafter = EagleProposer(config, torch.device("cpu"), MagicMock())
            drafter.model, drafter.attn_metadata_builder = DraftModel(config), MagicMock()
            for size in GRAPH_SIZES:  # as start-up captures them
                drafter.dummy_run(size)
            runner = object.__new__(GPUModelRunner)
            runner.drafter = drafter
            eagle_dp_dummy_run.check_shape(SimpleNamespace(model_runner=runner))
            eagle_dp_dummy_run.apply(SimpleNamespace(model_runner=runner))
            drafter.use_cuda_graph |= case == "with-graphs"
            Path(folder, f"{case}-{tokens}").mkdir(exist_ok=True)
            device.log_to(Path(folder, f"{case}-{tokens}"))
            for requests in STEPS:
                propose(drafter, requests[rank]) if requests[rank] else drafter.dummy_run(1)
    torch.distributed.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
