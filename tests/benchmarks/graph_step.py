"""`python graph_step.py COLLECTIVES` prints the seconds of a CUDA graph step without the probe's hooks and with them.

Without a GPU the device and its driver do nothing, so only the host's time is left.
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
from stallscope_probe.recording.state import SWITCHES
from tests.gpu.ranks import stand_in
from tests.vllm.plugins import switching

STEPS, TURN = 4000, 50
HAS_GPU = torch.cuda.is_available()


def set_forward_context():
    return contextlib.nullcontext()


class PyNcclCommunicator:
    group, disabled = object(), False

    def all_reduce(self, in_tensor):
        in_tensor.add_(1)


class Runner:
    def __init__(self, collectives):
        self.collectives, self.synchronize = collectives, torch.cuda.synchronize if HAS_GPU else int
        self.graph, self.hidden = torch.cuda.CUDAGraph(), torch.zeros(4096, device="cuda" if HAS_GPU else "cpu")

    def _forward(self):
        torch.cuda._sleep(int(3.5e-3 * stand_in.CYCLES_PER_SECOND))
        for _ in range(self.collectives):
            PyNcclCommunicator().all_reduce(self.hidden)

    def _dummy_run(self, tokens):
        self._forward()
        self.synchronize()
        self.graph.capture_begin()
        self._forward()
        self.graph.capture_end()

    def execute_model(self, tokens):
        with set_forward_context():
            self.graph.replay()
        self.synchronize()


def main(collectives):
    if not HAS_GPU:
        stand_in.install_in_torch(SimpleNamespace(rank=0, capture=None, launch=id, launch_kernel=id))
    torch.cuda.set_stream(torch.cuda.Stream())  # graphs cannot be captured on the default stream
    module = ModuleType("vllm.distributed.device_communicators.pynccl")
    module.PyNcclCommunicator, sys.modules[module.__name__] = PyNcclCommunicator, module
    register()
    worker = Worker(SimpleNamespace(), 0)
    roles.adopt_worker(worker)
    group = process.current().new_group("tp", 2, 0, required=True)
    membership.members[id(PyNcclCommunicator.group)] = group, "device"
    worker.model_runner = Runner(collectives)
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
