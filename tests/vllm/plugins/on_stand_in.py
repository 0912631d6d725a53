"""For `--worker-cls on_stand_in.Worker`: real vLLM on the stand-in GPU of tests/gpu.

Its collectives go through vLLM's own CudaCommunicator and PyNccl to the stand-in NCCL, and a step's output waits for
the stand-in's stream. No data moves between the ranks, so the tokens mean nothing.
"""

import os

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.gpu.ranks import stand_in


class Worker(CPUWorker):
    def init_device(self):
        self.stand_in = stand_in.install(self.rank, os.environ["NVML_STAND_IN_FOLDER"])
        self.next_kernel = None
        super().init_device()

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        self.model_runner.model.register_forward_pre_hook(self._launch_kernel)

    def sample_tokens(self, *args, **kwargs):
        output = super().sample_tokens(*args, **kwargs)
        torch.cuda.synchronize()
        return output

    def order_kernel(self, seconds, does, after_passes):
        """A later forward pass has a kernel of that length, which `works` or `spins`."""
        self.next_kernel = [float(seconds), does, int(after_passes)]

    def _launch_kernel(self, *args):
        if self.next_kernel:
            seconds, does, after_passes = self.next_kernel
            self.next_kernel = [seconds, does, after_passes - 1] if after_passes else None
            if not after_passes:
                self.stand_in.launch_kernel(seconds, does)
