"""A process with every kind of hook on classes of vLLM's shapes, and no vLLM. Programs that use it print JSON."""

import contextlib
import ctypes
import sys
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist

from stallscope.demo.worker import SchedulerOutput
from stallscope_probe import register
from stallscope_probe.hooks.torch import graphs, membership
from stallscope_probe.hooks.vllm import process, queues, roles
from stallscope_probe.recording import compiled
from stallscope_probe.recording.state import SWITCHES


def beneath(then):
    """Each hooked method does what its caller says: nothing, another hooked call, or raising."""
    return then() if then else None


class PyNcclCommunicator:
    disabled = False

    def all_reduce(self, in_tensor, then=None):
        return beneath(then)

    def all_gather(self, output_tensor, then=None):
        return beneath(then)

    def all_gatherv(self, output_tensor, then, sizes):
        return beneath(then)

    def send(self, then, dst):
        return beneath(then)


class CustomAllreduce:
    disabled = False

    def custom_all_reduce(self, input, then=None):
        return beneath(then)

    def custom_all_gather(self, inp, then=None):
        return beneath(then)


class CudaCommunicator:
    def all_reduce(self, input_, then=None):
        return beneath(then)


class MessageQueue:
    def __init__(self, address):
        self.handle = SimpleNamespace(local_subscribe_addr=address)

    def enqueue(self, message, then=None):
        beneath(then)

    def dequeue(self, timeout=None, then=None, message=None):
        beneath(then)
        return message


class CUDAGraph:
    is_capturing = False

    def capture_begin(self):
        CUDAGraph.is_capturing = True

    def capture_end(self):
        CUDAGraph.is_capturing = False

    def replay(self, then=None):
        return beneath(then)


def set_forward_context():
    return contextlib.nullcontext("context")


class Runner:
    drafter = None

    def _dummy_run(self, tokens, then=None):
        return beneath(then)


class Worker:
    rank, vllm_config, model_runner = 0, SimpleNamespace(), Runner()

    def compile_or_warm_up_model(self):
        pass

    def execute_model(self, scheduler_output, then=None):
        return beneath(then)

    def sample_tokens(self, then=None):
        return beneath(then)


def output_of(tokens):
    return SchedulerOutput(tokens, {f"request-{number}": 1 for number in range(tokens % 3)})


def install(path):
    """`path` is the one that must be in use. The stand-in driver, which does a mark at once, must be in reach."""
    kinds = {"pynccl": PyNcclCommunicator, "cuda_communicator": CudaCommunicator, "custom_all_reduce": CustomAllreduce}
    for name, kind in kinds.items():
        module = sys.modules[name] = ModuleType(name := f"vllm.distributed.device_communicators.{name}")
        setattr(module, kind.__name__, kind)
    register()
    assert bool(compiled.hot_path().twins) == (path == "compiled"), compiled.hot_path()
    graphs.watch(SimpleNamespace(CUDAGraph=CUDAGraph, is_current_stream_capturing=lambda: CUDAGraph.is_capturing))
    queues.watch_queue(sys.modules[__name__])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    PyNcclCommunicator.group = CustomAllreduce.group = CudaCommunicator.cpu_group = dist.group.WORLD
    cuda = torch.cuda
    cuda.is_initialized, cuda.current_device, cuda.get_device_properties = lambda: True, lambda: 0, lambda _: None
    cuda.is_current_stream_capturing = lambda: CUDAGraph.is_capturing
    torch._C._cuda_getCurrentRawStream = lambda _: 0x7F0000000001
    return ctypes.CDLL("libcuda.so.1")


def start():
    """A new journal, in which the group of one counts as a group of two."""
    process.close()
    roles.start_over()
    for switch in SWITCHES:
        switch.failure = None
    roles.adopt_worker(worker := Worker())
    recorder = process.current()
    membership.members[id(dist.group.WORLD)] = recorder.new_group("tp", 2, 0, required=True), "device"
    worker.compile_or_warm_up_model()
    return worker, recorder
