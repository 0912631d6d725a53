"""One rank of a GPU-shaped engine under the probe: `python rank.py DEVICE RANK RANKS STORE_FILE PLAN`.

The plan is JSON: for each step, what each rank does in it (the names in `Runner.actions`, with `+` between).
"""

import contextlib
import json
import sys
import time
from types import ModuleType, SimpleNamespace

import devices
import torch
import torch.distributed as dist

from stallscope.demo.worker import SchedulerOutput, Worker
from stallscope_probe import register
from stallscope_probe.hooks.vllm import groups, roles

LAYERS = 4


class GroupCoordinator:
    def __init__(self, backend):
        self.unique_name = "tp:0"
        self.device_group, self.cpu_group = dist.new_group(backend=backend), dist.new_group(backend="gloo")


class PyNcclCommunicator:
    def __init__(self, device, tp):
        self.group, self._device, self._group = tp.cpu_group, device, tp.device_group

    def all_reduce(self, in_tensor):
        self._device.all_reduce(in_tensor, self._group)

    def all_gather(self, output_tensor, input_tensor):
        self._device.all_gather(output_tensor, input_tensor, self._group)


def set_forward_context():
    return contextlib.nullcontext()


class Runner:
    def __init__(self, device, tp):
        self.nccl = PyNcclCommunicator(device, tp)
        self.hidden = {size: torch.zeros(size, device=device.name) for size in (64, 128)}
        self.logits = torch.zeros(64 * dist.get_world_size(), device=device.name)
        self.device, self.graphs, self.plan, self.pending = device, {}, "", lambda: None
        self.actions = {
            "eager": self.forward,
            "short": lambda: self.forward(layers=LAYERS - 1),
            "graph": lambda: self.replay(64),
            "other_graph": lambda: self.replay(128),
            "long_kernel": lambda: device.kernel(4),
            "gather": lambda: self.nccl.all_gather(self.logits, self.hidden[64]),
            "asleep": lambda: time.sleep(600),
        }

    def forward(self, size=64, layers=LAYERS):
        for _ in range(layers):
            self.nccl.all_reduce(self.hidden[size])

    def replay(self, size):
        self.graphs[size].replay()

    def _dummy_run(self, tokens):
        self.forward()
        self.actions["gather"]()
        self.device.event()()
        for size in self.hidden:
            self.graphs[size] = torch.cuda.CUDAGraph()
            self.graphs[size].capture_begin()
            self.forward(size)
            self.graphs[size].capture_end()

    def execute_model(self, tokens):
        actions = self.plan.split("+")
        with set_forward_context():
            for action in actions:
                self.actions.get(action, lambda: None)()
        # Under async scheduling the host waits only for the step before.
        earlier, self.pending = self.pending, self.device.event()
        (earlier if "async" in actions else self.pending)()


def main(kind, rank, ranks, store_file, plan):
    store = dist.FileStore(store_file, ranks)
    device = getattr(devices, kind)(rank, store)
    pynccl = ModuleType("vllm.distributed.device_communicators.pynccl")
    pynccl.PyNcclCommunicator = PyNcclCommunicator
    sys.modules[pynccl.__name__] = pynccl
    register()
    groups.watch_coordinator(sys.modules[__name__])
    worker = Worker(SimpleNamespace(), rank)
    roles.adopt_worker(worker)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    worker.model_runner = Runner(device, GroupCoordinator(device.backend))
    worker.compile_or_warm_up_model()
    for step in plan:
        worker.model_runner.plan = step if isinstance(step, str) else step[rank]
        worker.execute_model(SchedulerOutput(1, {"request": 1}))
    worker.model_runner.pending()
    print("done", flush=True)
    time.sleep(600)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], json.loads(sys.argv[5]))
