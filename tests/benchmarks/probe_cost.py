"""`python probe_cost.py on|python|off` times one block of calls for each name of an action on its standard input."""

import functools
import os
import sys
import time
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist

from stallscope.demo.worker import ModelRunner, SchedulerOutput, Worker
from stallscope_probe import register
from stallscope_probe.hooks.torch import graphs, membership
from stallscope_probe.hooks.vllm import process, roles
from stallscope_probe.recording import compiled
from stallscope_probe.recording.state import SWITCHES

DEPTH = 30  # frames above a collective in vLLM's Llama
CALLS = 200


def microseconds(action, depth=DEPTH):
    """The calling thread's own CPU time for one call, over one block of them."""
    if depth:
        return microseconds(action, depth - 1)
    for _ in range(CALLS // 10):  # another process has had the core
        action()
    start = time.thread_time_ns()
    for _ in range(CALLS):
        action()
    return (time.thread_time_ns() - start) / CALLS / 1000


def in_file(file, function):
    function.__code__ = function.__code__.replace(co_filename=file)
    return function


def as_in_vllm(collective):
    """The frames between a model's layer and its communicator."""

    def plumbing(inner):
        return in_file("/vllm/distributed/parallel_state.py", lambda: inner())  # noqa: PLW0108

    def module_call(inner):
        return in_file("/torch/nn/modules/module.py", lambda: inner())  # noqa: PLW0108

    wrapped = plumbing(plumbing(plumbing(collective)))
    return module_call(module_call(in_file("/vllm/model_executor/layers/linear.py", lambda: wrapped())))  # noqa: PLW0108


class CudaCommunicator:
    cpu_group = None

    def __init__(self, beneath):
        self.beneath = beneath

    def all_reduce(self, input_):
        self.beneath(input_)


class PyNcclCommunicator:
    group, disabled = None, False

    def all_reduce(self, in_tensor):
        in_tensor.add_(in_tensor)


class CUDAGraph:
    capture_begin = capture_end = replay = lambda self: None


def actions(probed):
    tensor, worker = torch.ones(1), Worker(SimpleNamespace(), 0)
    if probed:
        for name, kind in (("cuda_communicator", CudaCommunicator), ("pynccl", PyNcclCommunicator)):
            module = sys.modules[name] = ModuleType(name := f"vllm.distributed.device_communicators.{name}")
            setattr(module, kind.__name__, kind)
            in_file("/vllm/distributed/communicator.py", kind.all_reduce)
        register()
        graphs.watch(SimpleNamespace(CUDAGraph=CUDAGraph, is_current_stream_capturing=lambda: True))
        roles.adopt_worker(worker)
    # A group of one takes no time to talk, and the probe is made to record it.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group = CudaCommunicator.cpu_group = PyNcclCommunicator.group = dist.group.WORLD
    if probed:
        membership.members[id(group)] = process.current().new_group("tp", 2, 0, required=True), "device"
    worker.model_runner = ModelRunner(None, None, None)
    worker.compile_or_warm_up_model()
    worker.model_runner.execute_model = lambda tokens: None

    @functools.partial(in_file, "/vllm/distributed/communicator.py")
    def on_gloo(tensor):
        dist.all_reduce(tensor, group=group)

    def collective(all_reduce):
        return as_in_vllm(in_file("/vllm/distributed/communicator.py", lambda: all_reduce(tensor)))

    def replay(collectives):
        graph = CUDAGraph()
        graph.capture_begin()
        for _ in range(collectives):
            PyNcclCommunicator().all_reduce(tensor)
        graph.capture_end()
        return graph.replay

    def step(requests):
        output = SchedulerOutput(requests, {f"request-{i}": 1 for i in range(requests)})
        return lambda: worker.execute_model(output)

    return {
        "communicator": collective(CudaCommunicator(PyNcclCommunicator().all_reduce).all_reduce),
        "communicator+gloo": collective(CudaCommunicator(on_gloo).all_reduce),
        "c10d": collective(on_gloo),
        **{f"replay-{count}": replay(count) for count in (1, 160)},
        **{f"step-{count}": step(count) for count in (1, 1024)},
    }


if __name__ == "__main__":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # on two cores, gloo's hand-offs swamp the figure
    os.environ["STALLSCOPE_PROBE"] = sys.argv[1]
    known = actions(sys.argv[1] != "off")
    assert sys.argv[1] != "on" or compiled.hot_path().twins, compiled.hot_path().reason
    for name in sys.stdin:
        took = microseconds(known[name.strip()])
        assert not any(switch.failure for switch in SWITCHES), "a hook that is off costs nothing"
        print("took", took, flush=True)
    os._exit(0)  # gloo's threads may abort an ordinary exit
