"""A GPU for two CPU ranks, beneath torch's and vLLM's own classes. Nothing here knows of stallscope.

As on a real one, a launch returns at once, and the stream gets past a collective only when the peer has launched the
same. Each launch goes into the rank's kernel log. A graph keeps its launches at capture, and repeats them at replay.
"""

import contextlib
import ctypes
import functools
import os
import queue
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import torch

CYCLES_PER_SECOND = 1.7e9


class Device:
    def __init__(self, rank, folder):
        self.rank, self.groups, self.capture = rank, {}, None
        self.abandoned = threading.Event()
        """While it is set nothing waits, so that ranks which hang run to the end of their steps."""
        self._stream = queue.SimpleQueue()
        self.log_to(folder)
        threading.Thread(target=self._run, daemon=True).start()

    def log_to(self, folder):
        self._log = open(Path(folder, f"kernels-{self.rank}"), "ab", buffering=0)  # noqa: SIM115
        self._peers_log = Path(folder, f"kernels-{1 - self.rank}")
        self._shown = Path(os.environ["NVML_STAND_IN_FOLDER"], f"gpu{self.rank}")
        self._shown.write_text("idle")

    def launch(self, work):
        """A line for a collective, or a function for the stream to run."""
        if self.capture is not None:
            self.capture.append(work)
        elif isinstance(work, str):
            self._stream.put(functools.partial(self._meet, *self.note(work)))
        else:
            self._stream.put(work)

    def launch_kernel(self, seconds, does="spins"):
        """One that takes its time. It `works`, with memory activity, or `spins` without any, as a wait does."""

        def run():
            with self._shown_to_nvml(does):
                self.abandoned.wait(seconds)

        self.launch(run)

    @contextlib.contextmanager
    def _shown_to_nvml(self, does):
        self._shown.write_text(does)
        yield
        self._shown.write_text("idle")

    def note(self, line):
        """By itself, for a collective that the host runs."""
        offset, data = self._log.tell(), f"{line}\n".encode()
        self._log.write(data)
        return offset, data

    def event(self):
        reached = threading.Event()
        self.launch(reached.set)
        return reached

    def _run(self):
        while True:
            self._stream.get()()

    def _meet(self, offset, data):
        def has_peer_launched():
            with contextlib.suppress(FileNotFoundError), open(self._peers_log, "rb") as log:
                return os.pread(log.fileno(), len(data), offset) == data

        if not has_peer_launched():
            with self._shown_to_nvml("spins"):
                while not (self.abandoned.is_set() or has_peer_launched()):
                    time.sleep(0.002)


class Stream:
    cuda_stream = 0x7F0000000001

    def __init__(self, *args, **kwargs):
        pass

    def synchronize(self):
        torch.cuda.synchronize()

    def wait_stream(self, other):
        pass


def install_in_torch(device):
    class Event:
        def record(self):
            self.synchronize = device.event().wait

    cuda = torch.cuda
    cuda.Stream, cuda.current_stream = Stream, lambda *_: Stream()
    cuda.Event, cuda.synchronize = Event, lambda *_: device.event().wait()
    cuda.stream, torch.accelerator.device_index = (lambda _: contextlib.nullcontext() for _ in range(2))
    cuda._sleep = lambda cycles: device.launch_kernel(cycles / CYCLES_PER_SECOND)
    # Dynamo refuses one function under several of torch's names.
    cuda.set_device, cuda.set_stream, cuda.empty_cache, torch._C._host_emptyCache = (lambda *_: None for _ in range(4))
    properties = SimpleNamespace(uuid=f"stand-in-{device.rank}", name="stand-in", gcnArchName="stand-in")
    cuda.get_device_properties = lambda _: properties
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: device.capture is not None
    torch._C._cuda_getCurrentRawStream = lambda _: Stream.cuda_stream
    if torch.version.cuda is None:  # a CUDA build would go on to call its real driver
        cuda.is_initialized, cuda.current_device, cuda.device_count = lambda: True, lambda: 0, lambda: 1
        _install_graphs(device)


def _install_graphs(device):
    """Only the native base class is replaced, which a CPU build of torch leaves empty."""

    def capture_begin(graph, **options):
        device.capture = graph.work = []

    def capture_end(graph):
        device.capture = None

    def replay(graph):
        for work in graph.work:
            device.launch(work)

    base = torch._C._CUDAGraph
    base.__new__, base.__init__ = lambda kind, *args: object.__new__(kind), lambda *args: None
    base.capture_begin, base.capture_end, base.replay = capture_begin, capture_end, replay
    torch.ops._C.weak_ref_tensor = lambda tensor: tensor


def install(rank, folder):
    """Beneath torch and vLLM, with the libraries that `tests.gpu.libraries.build` made."""
    from vllm.platforms.cpu import CpuPlatform
    from vllm.utils import torch_utils

    device = Device(rank, folder)
    install_in_torch(device)
    torch_utils._StreamPlaceholder = Stream
    communicator = "vllm.distributed.device_communicators.cuda_communicator.CudaCommunicator"
    CpuPlatform.get_device_communicator_cls = staticmethod(lambda: communicator)
    CpuPlatform.use_custom_op_collectives = staticmethod(lambda: True)
    CpuPlatform.graph_pool_handle = staticmethod(lambda: (0, 1))

    @ctypes.CFUNCTYPE(None, ctypes.c_long, ctypes.c_char_p, ctypes.c_size_t, *[ctypes.c_int] * 3)
    def on_kernel(comm, name, count, dtype, op, root):
        device.launch(f"{device.groups.get(comm, comm)} {name.decode()} nccl {count=} {dtype=} {op=} {root=}")

    @ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_uint64)
    def on_write(address, value):
        device.launch(lambda: setattr(ctypes.c_uint64.from_address(address), "value", value))

    def all_gather(group, output, tensor, options):
        """Up to 0.19, vLLM leaves this one to torch's own NCCL."""
        device.launch(f"tp all_gather c10d count={tensor.numel()}")

    torch.distributed.ProcessGroup._allgather_base = all_gather
    device.callbacks, device.driver = (on_kernel, on_write), ctypes.CDLL("libcuda.so.1")
    ctypes.CDLL(os.environ["VLLM_NCCL_SO_PATH"]).stand_in_on_kernel(on_kernel)
    device.driver.stand_in_on_write(on_write)
    return device
