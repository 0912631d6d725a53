"""What a rank runs on: a real GPU with real NCCL, or a stand-in whose stream is a thread."""

import ctypes
import queue
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist


def build_stand_ins(folder):
    """For LD_LIBRARY_PATH."""
    for source in Path(__file__).parent.glob("stand_ins/*.c"):
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / f"{source.stem}.so.1"], check=True)
    return folder


class Cuda:
    name, backend = "cuda", "nccl"

    def __init__(self, rank, store):
        torch.cuda.set_stream(torch.cuda.Stream())  # graphs cannot be captured on the default stream

    def all_reduce(self, tensor, group):
        dist.all_reduce(tensor, group=group)

    def all_gather(self, output, tensor, group):
        dist.all_gather_into_tensor(output, tensor, group=group)

    def kernel(self, seconds):
        torch.cuda._sleep(int(seconds * 1.7e9))

    def event(self):
        return torch.cuda.current_stream().record_event().synchronize


class StandIn:
    """As with NCCL, a call returns at once, and a collective ends only when its peer's stream reaches an equal one."""

    name, backend = "cpu", "gloo"

    def __init__(self, rank, store):
        self._store, self._stream, self._capture, self._count = store, queue.SimpleQueue(), None, 0
        threading.Thread(target=lambda: [work() for work in iter(self._stream.get, None)], daemon=True).start()

        def write(address, value):
            self._launch(lambda: setattr(ctypes.c_uint64.from_address(address), "value", value))

        self._on_write = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_uint64)(write)
        ctypes.CDLL("libcuda.so.1").stand_in_on_write(self._on_write)
        cuda, device = torch.cuda, self
        cuda.is_initialized, cuda.current_device = lambda: True, lambda: 0
        cuda.get_device_properties = lambda _: SimpleNamespace(uuid=f"stand-in-{rank}")
        cuda.is_current_stream_capturing = cuda.graphs.is_current_stream_capturing = lambda: self._capture is not None
        torch._C._cuda_getCurrentRawStream = lambda _: 0x7F0000000001

        class Graph:
            def capture_begin(self):
                device._capture = self._work = []

            def capture_end(self):
                device._capture = None

            def replay(self):
                for work in self._work:
                    device._launch(work)

        cuda.CUDAGraph = cuda.graphs.CUDAGraph = Graph

    def _launch(self, work):
        (self._stream.put if self._capture is None else self._capture.append)(work)

    def _meet(self, what):
        self._count += 1
        key = f"{self._count}/{what}"
        self._store.add(key, 1)
        while self._store.add(key, 0) < dist.get_world_size():
            time.sleep(0.002)

    def all_reduce(self, tensor, group):
        self._launch(lambda: self._meet(f"all_reduce {tensor.numel()}"))

    def all_gather(self, output, tensor, group):
        self._launch(lambda: self._meet(f"all_gather {tensor.numel()}"))

    def kernel(self, seconds):
        self._launch(lambda: time.sleep(seconds))

    def event(self):
        reached = threading.Event()
        self._launch(reached.set)
        return reached.wait
