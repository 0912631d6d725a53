"""The share that the probe adds to a 3.5 ms CUDA graph step: `python graph_step.py COLLECTIVES`. Needs a GPU."""

import contextlib
import statistics
import sys
import time
from types import ModuleType, SimpleNamespace

import torch

from stallscope.demo.worker import SchedulerOutput, Worker
from stallscope_probe import process, register, roles
from stallscope_probe.hooks import membership
from stallscope_probe.lanes import Group
from stallscope_probe.state import SWITCHES


def set_forward_context():
    return contextlib.nullcontext()


class CudaCommunicator:
    cpu_group = object()

    def all_reduce(self, input_):
        input_.add_(1)


class Runner:
    def __init__(self, collectives):
        self.collectives, self.graph, self.hidden = (
            collectives,
            torch.cuda.CUDAGraph(),
            torch.zeros(4096, device="cuda"),
        )

    def _dummy_run(self, tokens):
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        began = time.perf_counter()
        torch.cuda._sleep(10**8)
        torch.cuda.synchronize()
        cycles = int(3.5e-3 * 10**8 / (time.perf_counter() - began))
        with torch.cuda.graph(self.graph):
            torch.cuda._sleep(cycles)
            for _ in range(self.collectives):
                CudaCommunicator().all_reduce(self.hidden)

    def execute_model(self, tokens):
        with set_forward_context():
            self.graph.replay()
        torch.cuda.synchronize()


module = ModuleType("vllm.distributed.device_communicators.cuda_communicator")
module.CudaCommunicator, sys.modules[module.__name__] = CudaCommunicator, module
register()
worker = Worker(SimpleNamespace(), 0)
roles.adopt_worker(worker)
membership.members[id(CudaCommunicator.cpu_group)] = (
    Group(process.current().journal, "tp", 2, 0, required=True),
    "device",
)
worker.model_runner = Runner(int(sys.argv[1]))
worker.compile_or_warm_up_model()

seconds, output = {False: [], True: []}, SchedulerOutput(1, {"request": 1})
for number in range(4000):
    is_on = bool(number // 50 % 2)
    for switch in SWITCHES:
        switch.connect(process.current() if is_on else None)
    start = time.perf_counter()
    worker.execute_model(output)
    seconds[is_on].append(time.perf_counter() - start)
print(statistics.median(seconds[True]) / statistics.median(seconds[False]) - 1)
