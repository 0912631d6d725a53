"""What the probe adds on the host, in a process of its own: `python probe_cost.py MEASURE on|off`. Prints JSON."""

import json
import os
import statistics
import sys
import time
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist

from stallscope.demo.worker import ModelRunner, SchedulerOutput, Worker
from stallscope_probe import process, register, roles
from stallscope_probe.hooks import graphs, membership
from stallscope_probe.lanes import Group

DEPTH = 30  # frames above a collective in vLLM's Llama


def microseconds(action, calls=200, blocks=40):
    """The calling thread's own CPU time in the quickest quarter of the blocks, which other processes disturb least."""

    def block(depth):
        if depth:
            return block(depth - 1)
        start = time.thread_time_ns()
        for _ in range(calls):
            action()
        return (time.thread_time_ns() - start) / calls / 1000

    return statistics.mean(sorted(block(DEPTH) for _ in range(blocks))[: blocks // 4])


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
    beneath = None

    def all_reduce(self, input_):
        if self.beneath:
            self.beneath(input_)


class CUDAGraph:
    capture_begin = capture_end = replay = lambda self: None


def main(measure, probed):
    communicator, tensor = CudaCommunicator(), torch.ones(1)
    worker = Worker(SimpleNamespace(), 0)
    if probed:
        module = ModuleType("vllm.distributed.device_communicators.cuda_communicator")
        module.CudaCommunicator, sys.modules[module.__name__] = CudaCommunicator, module
        register()
        graphs.watch(SimpleNamespace(CUDAGraph=CUDAGraph, is_current_stream_capturing=lambda: True))
        roles.adopt_worker(worker)
    # A group of one takes no time to talk, and the probe is made to record it.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group = communicator.cpu_group = dist.group.WORLD
    if probed:
        membership.members[id(group)] = Group(process.current().journal, "tp", 2, 0, required=True), "device"
    worker.model_runner = ModelRunner(None, None, None)
    worker.compile_or_warm_up_model()

    def call_c10d():
        dist.all_reduce(tensor, group=group)

    def call_communicator():
        communicator.all_reduce(tensor)

    calls = {"c10d": call_c10d, "communicator": call_communicator}
    if measure.endswith("+gloo"):  # each call then switches threads, which leaves the probe's code cold
        communicator.beneath, measure = lambda x: dist.all_reduce(x, group=group), "communicator"
    if measure in calls:
        return microseconds(as_in_vllm(in_file("/vllm/distributed/communicator.py", calls[measure])))
    kind, _, count = measure.partition("-")
    if kind == "replay":
        graph = CUDAGraph()
        graph.capture_begin()
        for _ in range(int(count)):
            call_communicator()
        graph.capture_end()
        return microseconds(graph.replay)
    scheduled = {f"request-{i}": 1 for i in range(int(count))}
    output = SchedulerOutput(len(scheduled), scheduled)
    worker.model_runner.execute_model = lambda tokens: None
    return microseconds(lambda: worker.execute_model(output))


if __name__ == "__main__":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # on two cores, gloo's hand-offs swamp the figure
    print(json.dumps(main(sys.argv[1], sys.argv[2] == "on")), flush=True)
    os._exit(0)  # gloo's threads may abort an ordinary exit
