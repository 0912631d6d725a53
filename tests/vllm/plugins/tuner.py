"""Runs vLLM's own FlashInfer tuning on a CPU, over a stand-in for FlashInfer. Load it with `--worker-cls tuner.Worker`.

As FlashInfer's does, the stand-in keys a MoE entry by rank, and all-reduces the timing of each entry that it lacks.
"""

import contextlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm.config import VllmConfig
from vllm.model_executor.warmup import kernel_warmup
from vllm.utils import flashinfer
from vllm.v1.worker.cpu_worker import CPUWorker

from stallscope_probe.bugs import facts

VllmConfig.pretended_device, facts.OPTIONS["device"].paths = "cuda", ("pretended_device",)


class Tuner:
    def __init__(self):
        self.entries, self.group = [], None

    def load_configs(self, file):
        self.entries = json.loads(Path(file).read_text())

    def save_configs(self, file):
        Path(file).write_text(json.dumps(self.entries))

    def set_group(self, group):
        self.group = group

    def run_model(self, **_):
        if (key := f"moe-{torch.distributed.get_rank()}") not in self.entries:
            self._profile_single_kernel()
            self.entries.append(key)

    def _profile_single_kernel(self):
        torch.distributed.all_reduce(torch.ones(1, dtype=torch.float64), group=self.group)


class Worker(CPUWorker):
    def compile_or_warm_up_model(self):
        tuner, runner = Tuner(), self.model_runner
        module = {"AutoTuner": SimpleNamespace(get=lambda: tuner), "set_autotune_process_group": tuner.set_group}
        sys.modules["flashinfer.autotuner"] = SimpleNamespace(**module)
        flashinfer.autotune = lambda **_: contextlib.nullcontext()
        kept = {name: getattr(runner, name) for name in ("vllm_config", "scheduler_config", "get_model")}
        kernel_warmup.flashinfer_autotune(SimpleNamespace(**kept, _dummy_run=tuner.run_model))
        return super().compile_or_warm_up_model()
