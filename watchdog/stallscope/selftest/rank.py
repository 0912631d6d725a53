"""One rank: `python -m stallscope.selftest.rank RANK STORE vllm|torch`.

It obeys one command for each line of its standard input, and answers each with a line of JSON.
"""

import contextlib
import importlib.util
import inspect
import json
import os
import queue
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from stallscope.demo import parallel
from stallscope.demo.worker import SchedulerOutput, Worker
from stallscope_probe import register
from stallscope_probe.hooks.vllm import groups, roles

_RANKS, _LAYERS, _ELEMENTS = 2, 4, 4096
_TIMED_STEPS, _CALIBRATION_CYCLES = 100, 50_000_000


@contextlib.contextmanager
def set_forward_context() -> Iterator[None]:
    """The probe counts passes by this name, and puts a device mark at the end of each."""
    yield


class Runner:
    def __init__(self, group: Any, device: str, capturing: Callable[[], Any] | None) -> None:
        self._group, self._capturing = group, capturing
        self._hidden = torch.zeros(_ELEMENTS, device=device)
        self.graph: Any = None
        self.work: Callable[[], None] = self.forward

    def forward(self) -> None:
        for _ in range(_LAYERS):
            self._group.all_reduce(self._hidden)

    def gather(self) -> None:
        self._group.all_gather(self._hidden)

    def _dummy_run(self, tokens: int) -> None:
        self.forward()
        self.gather()
        if self._capturing:
            torch.cuda.synchronize()
            self.graph = torch.cuda.CUDAGraph()
            with self._capturing() as context, torch.cuda.graph(self.graph, stream=context.stream):
                self.forward()

    def execute_model(self, tokens: int) -> None:
        with set_forward_context():
            self.work()
        self.gather()


class Rank:
    def __init__(self, rank: int, store: str, *, may_use_vllm: bool) -> None:
        register()
        self._rank, self._output = rank, SchedulerOutput(1, {"request": 1})
        self._worker: Any = Worker(SimpleNamespace(model_config=SimpleNamespace(model="selftest")), rank)
        roles.adopt_worker(self._worker)
        self._gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if self._gpus:
            torch.cuda.set_device(rank % self._gpus)
        if self._gpus == 1:  # NCCL refuses two ranks on one GPU unless it takes them for two hosts
            os.environ.update(NCCL_HOSTID=f"stallscope-selftest-{rank}", NCCL_IB_DISABLE="1")
        self._uses_vllm = bool(self._gpus and may_use_vllm and importlib.util.find_spec("vllm"))
        self._runner = self._on_vllm(store) if self._uses_vllm else self._on_torch(store)
        vars(self._worker)["model_runner"] = self._runner
        self._worker.compile_or_warm_up_model()

    def _on_torch(self, store: str) -> Runner:
        groups.watch_coordinator(parallel)
        dist.init_process_group("gloo", store, rank=self._rank, world_size=_RANKS)
        if not self._gpus:
            return Runner(parallel.GroupCoordinator("tp"), "cpu", None)
        context = contextlib.nullcontext(SimpleNamespace(stream=torch.cuda.Stream()))
        return Runner(parallel.GroupCoordinator("tp", "nccl"), "cuda", lambda: context)

    def _on_vllm(self, store: str) -> Runner:
        if self._gpus == 1:  # these kernels spin until the peer's run too, which needs a GPU for each rank
            os.environ.update(VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ALLREDUCE_USE_FLASHINFER="0")
        from vllm import config
        from vllm.distributed import parallel_state
        from vllm.platforms import current_platform
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        parallel_state.set_custom_all_reduce(self._gpus > 1)
        backend = getattr(current_platform, "dist_backend", "nccl")
        with config.set_current_vllm_config(config.VllmConfig()):
            parallel_state.init_distributed_environment(_RANKS, self._rank, store, self._rank % self._gpus, backend)
            parallel_state.initialize_model_parallel(_RANKS)
        group = parallel_state.get_tp_group()
        return Runner(group, group.device, lambda: parallel_state.graph_capture(group.device))

    def describe(self) -> dict[str, object]:
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device()).name if self._gpus else None
        return {"gpus": self._gpus, "gpu": gpu, "uses_vllm": self._uses_vllm}

    def healthy(self) -> int:
        """Each rank by turns replays what the other runs eagerly. Returns the number of steps."""
        ways = [(False, False)] * 5 + [(True, True), (True, False), (False, True)] * 5
        for replays in ways:
            self._step(self._usual if replays[self._rank] else self._runner.forward)
        return len(ways)

    def cost(self) -> float:
        """The microseconds that the hooks add to the host's part of a graph step. Both ranks skip them alike."""
        graph, worker, output = self._runner.graph, self._worker, self._output
        watched: tuple[Callable[..., Any], ...] = type(worker).execute_model, set_forward_context, type(graph).replay
        bare = tuple(
            inspect.unwrap(function, stop=lambda layer: "_stallscope" not in dir(layer)) for function in watched
        )
        seconds: tuple[list[float], list[float]] = [], []

        def execute_model(tokens: int) -> None:
            with context():
                replay(graph)

        worker.model_runner = SimpleNamespace(execute_model=execute_model)
        for number in range(2 * _TIMED_STEPS):
            step, context, replay = (bare, watched)[number % 2]
            began = time.perf_counter()
            step(worker, output)
            seconds[number % 2].append(time.perf_counter() - began)
            torch.cuda.synchronize()
        worker.model_runner = self._runner
        return 1e6 * (statistics.median(seconds[1]) - statistics.median(seconds[0]))

    def stuck_kernel(self, seconds: str) -> None:
        for _ in range(2):  # the first launch loads the kernel
            began = time.monotonic()
            torch.cuda._sleep(_CALIBRATION_CYCLES)
            torch.cuda.synchronize()
        cycles = int(_CALIBRATION_CYCLES * float(seconds) / (time.monotonic() - began))

        def work() -> None:
            torch.cuda._sleep(cycles)
            self._usual()

        self._step(work)

    def skip(self) -> None:
        """rank1 leaves out one forward pass, so this never returns."""
        for _ in range(3):
            self._step(self._usual)
        self._step((lambda: None) if self._rank else self._usual)

    def _usual(self) -> None:
        self._runner.graph.replay() if self._gpus else self._runner.forward()

    def _step(self, work: Callable[[], None]) -> None:
        self._runner.work = work
        self._worker.execute_model(self._output)
        if self._gpus:
            torch.cuda.synchronize()


def _read_commands(commands: "queue.SimpleQueue[str]") -> None:
    """However the selftest ends, its end of this pipe closes."""
    for line in sys.stdin:
        commands.put(line)
    os._exit(0)


def main(number: str, store: str, through: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM and NCCL log to standard output
    commands: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_read_commands, args=(commands,), daemon=True).start()
    rank = Rank(int(number), store, may_use_vllm=through == "vllm")
    while True:
        name, *arguments = commands.get().split()
        print(json.dumps(getattr(rank, name)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
