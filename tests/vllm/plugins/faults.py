"""Injects one fault into one rank of a running vLLM, when a test writes $FAULT_FOLDER/order.

The order is JSON: the fault, the rank, how many of the chances to commit it to let pass first, and for dense replicas,
whose ranks are numbered alike, the replica. The time at which it strikes is written to $FAULT_FOLDER/struck.
A fault that lasts does so until the test removes that file.
"""

import contextlib
import ctypes
import fcntl
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import torch

_passed = _replica = 0
_lasting = set()


def _is_due(*faults, rank=None):
    global _passed  # noqa: PLW0603
    path = Path(os.environ["FAULT_FOLDER"], "order")
    try:
        order = json.loads(path.read_text())
    except FileNotFoundError:
        return None
    if order["fault"] not in faults or order["rank"] != (torch.distributed.get_rank() if rank is None else rank):
        return None
    if order.get("replica") not in (None, _replica):
        return None
    _passed += 1
    if _passed <= order["after"]:
        return None
    _passed = 0
    path.unlink()
    path.with_name("struck").write_text(str(time.time()))
    return order["fault"]


def _lasts(fault, rank=None):
    if _is_due(fault, rank=rank):
        _lasting.add(fault)
    elif fault in _lasting and not Path(os.environ["FAULT_FOLDER"], "struck").exists():
        _lasting.remove(fault)
    return fault in _lasting


def _compile():
    """Longer than it takes for a suspicion to count as hung."""
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 70: pass"], check=True)


def _compile_with_inductor():
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache):
        os.environ.pop("TORCHDYNAMO_DISABLE", None)
        torch._dynamo.reset()
        torch.compile(lambda values: values.sin().softmax(0) + 1)(torch.ones(64))


def _build_behind_a_dead_lock():
    """torch waits for as long as the lock file is there, and then takes the library to have been built."""
    from torch.utils import cpp_extension

    folder = Path(os.environ["FAULT_FOLDER"])
    with tempfile.TemporaryDirectory() as build, contextlib.suppress(ImportError, OSError):
        Path(build, "lock").symlink_to(folder / "struck")
        cpp_extension.load_inline(f"kernel{time.monotonic_ns()}", "", build_directory=build)


def _in_all_reduce(all_reduce, group, tensor):
    if _lasts("straggle"):
        time.sleep(0.04)
    sudden = ("skip_all_reduce", "wrong_size", "wrong_dtype", "raise", "sigkill", "sigstop", "break_probe")
    pauses = {
        "stuck_in_step": stuck_in_user_code,
        "compile": _compile,
        "torch_compile": _compile_with_inductor,
        "dead_compiler": _build_behind_a_dead_lock,
    }
    match _is_due(*sudden, *pauses, "file_lock", "hold_gil", "nap"):
        case pause if pause in pauses:
            pauses[pause]()
        case "nap":
            time.sleep(3)
        case "file_lock":
            with open(Path(os.environ["FAULT_FOLDER"], "lock")) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
        case "hold_gil":
            ctypes.PyDLL(None).sleep(20)
        case "skip_all_reduce":
            return tensor
        case "wrong_size":
            return all_reduce(group, torch.cat([tensor, tensor]))[: len(tensor)]
        case "wrong_dtype":
            same_width = {torch.float32: torch.int32, torch.bfloat16: torch.float16}[tensor.dtype]
            all_reduce(group, tensor.view(same_width).clone())
            return tensor
        case "raise":
            raise ArithmeticError("SECRET-IN-A-MESSAGE")
        case "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "sigstop":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "break_probe":
            from stallscope_probe.hooks.torch.membership import members

            members.update(dict.fromkeys(members, "broken"))
    return all_reduce(group, tensor)


def _in_all_gather(all_gather, group, tensor, dim=-1):
    if _is_due("skip_gather"):
        return torch.cat([tensor] * group.world_size, dim)
    return all_gather(group, tensor, dim)


def _in_dummy_batch(execute, worker):
    return None if _is_due("skip_dummy_step") else execute(worker)


def _in_init_device(init_device, worker):
    global _replica  # noqa: PLW0603
    _replica = getattr(worker.parallel_config, "data_parallel_index", 0)
    if _is_due("no_rendezvous", rank=worker.rank):
        time.sleep(3600)
    if _is_due("slow_start", rank=worker.rank):
        _compile()
    if os.environ.get("TORCH_FR_BUFFER_SIZE"):
        threading.Thread(target=_dump_flight_recorder, daemon=True).start()
    return init_device(worker)


def _dump_flight_recorder():
    folder = Path(os.environ["FAULT_FOLDER"])
    while not (folder / "dump").exists():
        time.sleep(0.2)
    if torch.distributed.is_initialized():
        trace = torch._C._distributed_c10d._dump_fr_trace_json()
        (folder / f"trace_{torch.distributed.get_rank()}.json").write_bytes(trace)


def _in_allocate_slots(allocate, manager, request, *args, **kwargs):
    if _lasts("admit_nothing", rank=0):
        return None
    if _lasts("thrash", rank=0) and request.status.name == "RUNNING":  # so it preempts the request itself
        return None
    return allocate(manager, request, *args, **kwargs)


def _in_convert(convert, *args, **kwargs):
    _blocks("block_input")
    return convert(*args, **kwargs)


def _in_add_request(add, *args, **kwargs):
    _blocks("block_admission")
    return add(*args, **kwargs)


def _in_encode_into(encode, *args, **kwargs):
    _blocks("block_output")
    return encode(*args, **kwargs)


def _blocks(fault):
    """Outside a worker, the rank that is ordered is the DP rank."""
    if _is_due(fault, rank=_replica):
        stuck_in_user_code()


def stuck_in_user_code():
    struck = os.path.join(os.environ["FAULT_FOLDER"], "struck")
    while os.access(struck, os.F_OK):
        time.sleep(0.05)


class BlockLoop:
    """For `--middleware faults.BlockLoop`: a synchronous call on the API server's event loop."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if scope.get("path") == "/v1/completions":
            _blocks("block_loop")
        await self.app(scope, receive, send)


def _in_busy_loop(run, engine):
    global _replica  # noqa: PLW0603
    _replica = engine.engine_index
    return run(engine)


def _in_notify(notify, condition):
    return None if _is_due("lose_wakeup", rank=0) else notify(condition)


def _in_handle_request(handle, engine, kind, request):
    """A resume that reaches this engine only after a request has."""

    def hand_over_later():
        while not engine.engines_running:
            time.sleep(0.01)
        engine.input_queue.put((kind, request))

    if (
        kind.name == "UTILITY"
        and request[2] == "resume_scheduler"
        and _is_due("delay_resume", rank=engine.engine_index)
    ):
        return threading.Thread(target=hand_over_later, daemon=True).start()
    return handle(engine, kind, request)


def _in_enqueue_output(enqueue, *args):
    return None if _is_due("lose_reply") else enqueue(*args)


def _in_sample_tokens(sample, *args, **kwargs):
    if _is_due("stuck_in_sampling"):
        stuck_in_user_code()
    output = sample(*args, **kwargs)
    return _failing_output() if _is_due("raise_in_output") else output


def _failing_output():
    """As a GPU's does after an illegal memory access, when the output thread waits for its copy."""
    from vllm.v1.outputs import AsyncModelRunnerOutput

    class Output(AsyncModelRunnerOutput):
        def get_output(self):
            raise torch.AcceleratorError("SECRET-IN-A-MESSAGE")

        def get_kv_connector_output(self):
            return None

    return Output()


def _around(owner, name, fault):
    original = getattr(owner, name)

    @functools.wraps(original)
    def faulty(*args, **kwargs):
        return fault(original, *args, **kwargs)

    # As part of vLLM's plumbing, so that call sites are the model's, as they would be for a real bug.
    for function in (faulty, fault):
        function.__code__ = function.__code__.replace(co_filename="/vllm/distributed/injected_fault.py")
    setattr(owner, name, faulty)


@functools.cache
def install():
    if "FAULT_FOLDER" not in os.environ:
        return
    from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
    from vllm.distributed.parallel_state import GroupCoordinator
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore, EngineCoreProc
    from vllm.v1.executor.multiproc_executor import WorkerProc
    from vllm.v1.serial_utils import MsgpackEncoder
    from vllm.v1.worker.cpu_worker import CPUWorker
    from vllm.v1.worker.gpu_worker import Worker

    _around(GroupCoordinator, "all_reduce", _in_all_reduce)
    _around(GroupCoordinator, "all_gather", _in_all_gather)
    _around(Worker, "execute_dummy_batch", _in_dummy_batch)
    _around(Worker, "sample_tokens", _in_sample_tokens)
    _around(CPUWorker, "init_device", _in_init_device)
    _around(KVCacheManager, "allocate_slots", _in_allocate_slots)
    _around(EngineCoreProc, "run_busy_loop", _in_busy_loop)
    _around(EngineCoreProc, "_handle_client_request", _in_handle_request)
    _around(SpinCondition, "notify", _in_notify)
    _around(EngineCore, "preprocess_add_request", _in_convert)
    _around(Scheduler, "add_request", _in_add_request)
    _around(MsgpackEncoder, "encode_into", _in_encode_into)
    _around(WorkerProc, "enqueue_output", _in_enqueue_output)
