"""`python graph_step.py COLLECTIVES` prints the seconds of a CUDA graph step without the probe's hooks and with them.

Without a GPU the device does nothing, so only the host's time is left.
"""

import contextlib
import statistics
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

sys.path.append(str(Path(__file__).parents[2]))

from stallscope.demo.worker import SchedulerOutput, Worker
from stallscope_probe import register
from stallscope_probe.hooks.torch import membership
from stallscope_probe.hooks.vllm import process, roles
from stallscope_probe.journal import layout
from stallscope_probe.recording.lanes import Group
from stallscope_probe.recording.state import SWITCHES
from tests.gpu import devices
from tests.vllm.plugins import switching

STEPS, TURN = 4000, 50


class NoDevice(devices.StandIn):
    def _launch(self, work):
        pass

    def event(self):
        return int


def set_forward_context():
    return contextlib.nullcontext()


class CudaCommunicator:
    cpu_group = object()

    def all_reduce(self, input_):
        input_.add_(1)


class Runner:
    def __init__(self, device, collectives):
        self.device, self.collectives = device, collectives
        self.graph, self.hidden = torch.cuda.CUDAGraph(), torch.zeros(4096, device=device.name)

    def _forward(self):
        self.device.kernel(3.5e-3)
        for _ in range(self.collectives):
            CudaCommunicator().all_reduce(self.hidden)

    def _dummy_run(self, tokens):
        self._forward()
        self.device.event()()
        self.graph.capture_begin()
        self._forward()
        self.graph.capture_end()

    def execute_model(self, tokens):
        with set_forward_context():
            self.graph.replay()
        self.device.event()()


def main(collectives):
    device = (devices.Cuda if torch.cuda.is_available() else NoDevice)(0, None)
    module = ModuleType("vllm.distributed.device_communicators.cuda_communicator")
    module.CudaCommunicator, sys.modules[module.__name__] = CudaCommunicator, module
    register()
    worker = Worker(SimpleNamespace(), 0)
    roles.adopt_worker(worker)
    group = Group(process.current().journal, "tp", 2, 0, required=True)
    membership.members[id(CudaCommunicator.cpu_group)] = group, "device"
    worker.model_runner = Runner(device, collectives)
    worker.compile_or_warm_up_model()

    seconds, output = ([], []), SchedulerOutput(1, {"request": 1})
    for number in range(STEPS):
        is_on = number // TURN % 2
        if number % TURN == 0:
            switching.set_hooks(is_on, ("torch", "stallscope.demo", "__main__"))
        start = time.perf_counter()
        worker.execute_model(output)
        seconds[is_on].append(time.perf_counter() - start)
    assert not any(switch.failure for switch in SWITCHES)
    assert (group.count, process.current().words[layout.MARKS_ISSUED]) == (collectives * (STEPS // 2 + 1), STEPS)
    print(*map(statistics.median, seconds))


if __name__ == "__main__":
    main(int(sys.argv[1]))
