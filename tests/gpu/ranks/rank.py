"""One rank on vLLM's GPU path: `python rank.py LAYOUT RANK FOLDER stand-in|cuda [ray]`.

Only the worker, its model runner and its model are not vLLM's. Each line on standard input is a run: a new journal, a
warm-up, and steps. A new line makes the run before it give up, so one start serves many tests.
"""

import json
import multiprocessing
import os
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import MagicMock

import backends
import stand_in
import torch
from steps import GRAPH_TOKENS, Step

LAYOUT, RANK, FOLDER, IS_RAY = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), "ray" in sys.argv[5:]
DEVICE = stand_in.install(RANK, FOLDER) if sys.argv[4] == "stand-in" else None
PLACE, BACKEND = (torch.device("cpu"), "gloo") if DEVICE else (torch.device("cuda:0"), "nccl")
TP, DP = {"single": (1, 1), "tp": (2, 1), "dp": (1, 2), "ep": (1, 2)}[LAYOUT]
if IS_RAY:  # vLLM defines its RayWorkerWrapper only if these can be imported
    for part in ("", ".actor", ".util", ".util.placement_group", ".util.scheduling_strategies", "._private.state"):
        sys.modules[f"ray{part}"] = MagicMock(__spec__=MagicMock())

from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.config import CUDAGraphMode, ModelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state as groups
from vllm.forward_context import BatchDescriptor, set_forward_context
from vllm.plugins import load_general_plugins
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.dp_utils import coordinate_batch_across_dp
from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase


class Runner:
    def __init__(self, config):
        import models

        self.config, self.step, self.pending = config, Step(), None
        self.model = models.Experts(DEVICE) if DP > 1 else models.Dense(PLACE)
        self.inputs = torch.zeros(64, models.HIDDEN, device=PLACE)
        self.choose = backends.install(DEVICE, groups.get_tp_group()) if DEVICE and TP > 1 else id

    def forward(self, step):
        self.choose(step.backend)
        tokens, sizes = step.tokens, None
        mode = CUDAGraphMode.FULL if step.how == "graph" else CUDAGraphMode.NONE
        if DP > 1:
            DEVICE.note("dp all_reduce gloo")
            parallel = self.config.parallel_config
            _, agreed, _ = coordinate_batch_across_dp(
                tokens, False, parallel_config=parallel, cudagraph_mode=mode.value
            )
            sizes = torch.tensor(step.sizes or agreed.tolist())
            tokens = int(sizes[RANK])
        batch = {"num_tokens": tokens, "num_tokens_across_dp": sizes, "batch_descriptor": BatchDescriptor(tokens)}
        with set_forward_context(None, self.config, cudagraph_runtime_mode=mode, **batch):
            if step.kernel_works:
                DEVICE.launch_kernel(step.kernel_seconds, "works")
            elif step.kernel_seconds:
                torch.cuda._sleep(int(step.kernel_seconds * stand_in.CYCLES_PER_SECOND))
            if step.how != "skipped":
                (self.graphs if step.how == "graph" else self.model)(self.inputs[:tokens], step)
        if step.mishap == "marks_refused":
            DEVICE.driver.stand_in_refuse_marks(1)
        if step.balances:
            groups.get_ep_group().all_reduce(self.inputs[0])

    def capture_model(self):
        self.graphs = CUDAGraphWrapper(self.model, self.config, CUDAGraphMode.FULL)
        with groups.graph_capture(PLACE):
            for tokens in GRAPH_TOKENS:
                self.forward(self.step._replace(how="graph", tokens=tokens))

    def _dummy_run(self, num_tokens):
        self.forward(self.step)

    def execute_model(self, scheduler_output, intermediate_tensors=None):
        if self.step.mishap == "asleep":
            DEVICE.abandoned.wait() if DEVICE else time.sleep(600)
        self.forward(self.step)

    def sample_tokens(self, grammar_output):
        if self.step.gathers:
            groups.get_tp_group().all_gather(self.inputs[:1])
        earlier, self.pending = self.pending, torch.cuda.Event()
        self.pending.record()
        (earlier if self.step.runs_ahead and earlier else self.pending).synchronize()


class Worker(WorkerBase):
    def init_device(self):
        self.device, store = PLACE, self.distributed_init_method
        torch.cuda.set_device(0)
        torch.distributed.init_process_group(BACKEND, init_method=store, rank=RANK, world_size=TP * DP)
        groups.set_custom_all_reduce(DEVICE is not None)  # it needs a GPU for each rank
        groups.init_distributed_environment(TP, self.rank, store, 0, BACKEND)
        groups.initialize_model_parallel(TP)
        self.model_runner = Runner(self.vllm_config)

    def compile_or_warm_up_model(self):
        self.model_runner._dummy_run(8)
        if self.captures:
            self.model_runner.capture_model()
        torch.cuda.synchronize()

    def execute_model(self, scheduler_output):
        return self.model_runner.execute_model(scheduler_output)

    def sample_tokens(self, grammar_output):
        return self.model_runner.sample_tokens(grammar_output)

    def execute_dummy_batch(self):
        self.model_runner._dummy_run(1)


def start():
    load_general_plugins()
    layout = {"tensor_parallel_size": TP, "data_parallel_size": DP, "data_parallel_rank": RANK if DP > 1 else 0}
    executor = "ray" if IS_RAY else "mp" if DEVICE else "external_launcher"  # the last does not count the GPUs
    layout |= {"enable_expert_parallel": LAYOUT == "ep", "distributed_executor_backend": executor}
    model = ModelConfig(str(FOLDER / "model"), skip_tokenizer_init=True, enforce_eager=True)
    config = VllmConfig(model_config=model, parallel_config=ParallelConfig(**layout, worker_cls="__main__.Worker"))
    rank, kind = RANK if TP > 1 else 0, WorkerWrapperBase
    if IS_RAY:
        from vllm.v1.executor.ray_utils import RayWorkerWrapper as kind
    wrapper = kind(rpc_rank=rank)
    arguments = {"vllm_config": config, "rank": rank, "local_rank": 0, "shared_worker_lock": multiprocessing.Lock()}
    wrapper.init_worker([{**arguments, "distributed_init_method": f"file://{FOLDER}/store"}] * 2)
    wrapper.init_device()
    return wrapper, config


def open_journal(wrapper, folder):
    """Digests that differ once differ for ever, so each run needs a journal of its own."""
    from stallscope_probe.hooks.vllm import groups as hooks
    from stallscope_probe.hooks.vllm import process, roles
    from stallscope_probe.recording.state import DEVICE as MARKS

    process.close()
    roles.start_over()
    os.environ["STALLSCOPE_DIR"], MARKS.failure = folder, None
    roles.adopt_worker(wrapper.worker, wrapper)
    if DEVICE and not torch.cuda.is_initialized():  # the stand-in cannot tell a CUDA build of torch that it has a GPU
        process.current().journal.add_fact("identity", gpu=f"GPU-stand-in-{RANK}")
    for name, group in (("tp", groups._TP), ("dp", groups._DP), ("ep", groups._EP)):
        if group is not None and group.world_size > 1:
            hooks.add_coordinator(process.current(), group)
            if DEVICE:
                DEVICE.groups[group.device_communicator.pynccl_comm.comm.value] = name


def run(wrapper, config, order, graph_thread):
    folder, runner = Path(order["folder"]), wrapper.worker.model_runner
    steps = [Step(*each) for each in order["steps"]]
    torch.cuda.synchronize()
    if DEVICE:
        if TP * DP > 1:
            torch.distributed.barrier()  # the peer may still be running through the last run
        DEVICE.abandoned.clear()
        DEVICE.log_to(folder)
        DEVICE.driver.stand_in_refuse_marks(0)
    open_journal(wrapper, order["journals"])
    runner.step, runner.pending, wrapper.worker.captures = Step(backend=order["backend"]), None, order["captures"]
    with set_current_vllm_config(config):
        wrapper.compile_or_warm_up_model()
    (folder / f"ready-{RANK}").write_text(json.dumps(issued()))
    if DEVICE:
        DEVICE.note("- serving")
    for step in steps:
        runner.step, output = step, SchedulerOutput.make_empty()
        output.num_scheduled_tokens, output.total_num_scheduled_tokens = {"request": step.tokens}, step.tokens
        if step.how == "dummy":  # an ordinary RPC, under Ray too
            wrapper.execute_dummy_batch()
        elif IS_RAY:
            graph_thread.submit(wrapper.execute_model_ray, (output, None)).result()
        else:
            wrapper.execute_model(output)
            wrapper.sample_tokens(None)
    torch.cuda.synchronize()
    (folder / f"done-{RANK}").touch()


def issued():
    """The operations of the warm-up, after which those of the steps are numbered."""
    from stallscope_probe.hooks.torch.membership import members

    named = {"tp": groups._TP, "dp": groups._DP, "ep": groups._EP}
    found = {name: members.get(id(group.cpu_group)) for name, group in named.items() if group}
    return {name: member[0].count for name, member in found.items() if member and member[0]}


def read_orders(orders):
    for line in sys.stdin:
        if DEVICE:
            DEVICE.abandoned.set()
        orders.put(json.loads(line))
    os._exit(0)


if __name__ == "__main__":
    started, orders, graph_thread = start(), queue.SimpleQueue(), ThreadPoolExecutor(1)
    threading.Thread(target=read_orders, args=(orders,), daemon=True).start()
    while True:
        run(*started, orders.get(), graph_thread)
