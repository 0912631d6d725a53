"""What counts as work during a start, on real processes, and where their stacks show them to be."""

import math
import sys
import time
from types import SimpleNamespace

import pytest

from stallscope.model.snapshot import Frame, GpuUse, Identity, Process
from stallscope.sources.vitals import VitalsSampler
from stallscope.vllm import occupations
from tests.support.processes import Job, until

SPIN = "while True: pass"
BUSY_CHILD = f"subprocess.run([sys.executable, '-c', '{SPIN}'])"
WORKER = ("vllm/v1/executor/multiproc_executor.py __init__", "vllm/v1/executor/multiproc_executor.py worker_main")
LOADS = ("vllm/model_loader/weight_utils.py safetensors_iterator", "vllm/v1/worker/gpu_worker.py load_model", *WORKER)
MEETS = ("torch/distributed/rendezvous.py _create_c10d_store", "vllm/distributed/parallel_state.py init", *WORKER)
AWAITS_WORKERS = ("multiprocessing/connection.py wait", "vllm/v1/executor/multiproc_executor.py wait_for_ready")
TRICKLE = "import time\nwhile True: open('/dev/zero', 'rb', 0).read(32 << 10); time.sleep(0.1)"


def stack_of(*places):
    return tuple(Frame(function, f"/site-packages/{file}", 1) for file, function in map(str.split, places))


def sample_start(tmp_path, program, places, gpu=None, *, is_hidden=False):
    """Whether the program shows work, and its vitals."""
    source = f"import subprocess, sys, time\nprint('up')\n{program}"
    with Job([sys.executable, "-uc", source], tmp_path / "log") as job:
        until(lambda: job.log)
        process = Process("rank0", Identity("key"), pid=None if is_hidden else job.process.pid, heartbeat=math.inf)
        gpus = SimpleNamespace(use_of=lambda _: gpu)
        sampler = VitalsSampler(lambda _: (0.0, stack_of(*places)), gpus=gpus)
        time.sleep(1)  # until a child has got under way
        began = sampler.sample((), (), [process])["key"].last_work
        time.sleep(0.5)
        vitals = sampler.sample((), (), [process])["key"]
    return vitals.last_work > began, vitals


@pytest.mark.parametrize(
    ("program", "places", "gpu", "is_work"),
    [
        (TRICKLE, LOADS, None, True),
        ("time.sleep(60)", LOADS, None, False),
        (SPIN, LOADS, GpuUse.IDLE, True),
        (SPIN, LOADS, GpuUse.SPINNING, False),
        (TRICKLE, MEETS, GpuUse.IDLE, False),
        (TRICKLE, ("asyncio/runners.py run", "vllm/entrypoints/cli/serve.py cmd"), None, True),
        (BUSY_CHILD, AWAITS_WORKERS, None, True),
        (f"subprocess.run([sys.executable, '-c', {TRICKLE!r}])", AWAITS_WORKERS, None, True),
    ],
    ids=["slow-disk", "stuck", "one-call", "waits-for-gpu", "polls", "thread", "child-computes", "child-downloads"],
)
@pytest.mark.slow
def test_signs_of_work_in_a_start(tmp_path, program, places, gpu, is_work):
    assert sample_start(tmp_path, program, places, gpu)[0] is is_work


def test_a_child_without_a_journal_is_awaited(tmp_path):
    program = "print(subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)']).pid); time.sleep(60)"

    is_work, vitals = sample_start(tmp_path, program, AWAITS_WORKERS)

    assert not is_work
    assert vitals.awaited_children == (int((tmp_path / "log").read_text().split()[1]),)


@pytest.mark.parametrize(("places", "is_work"), [(LOADS, False), (("subprocess.py wait", *LOADS), True)])
def test_a_hidden_process_whose_child_may_work_is_never_called_stuck(tmp_path, places, is_work):
    assert sample_start(tmp_path, "time.sleep(60)", places, is_hidden=True)[0] is is_work


@pytest.mark.parametrize(
    ("places", "place"),
    [
        (("vllm/distributed/device_communicators/pynccl_wrapper.py ncclCommInitRank", *WORKER), "nccl_start"),
        (MEETS, "rendezvous"),
        (("ray/_private/worker.py wait", "vllm/v1/executor/ray_utils.py _wait_until_pg_ready"), "ray_placement"),
        (("ray/_private/worker.py get", "vllm/v1/executor/ray_executor_v2.py _init_executor"), "other_process"),
        (("zmq/sugar/poll.py poll", "vllm/v1/engine/utils.py wait_for_engine_startup"), "child"),
        (("vllm/distributed/device_communicators/shm_broadcast.py wait_until_ready", *WORKER), "other_process"),
        (("asyncio/runners.py run", "vllm/entrypoints/cli/serve.py cmd"), "event_loop"),
        (("threading.py wait", "queue.py get", "vllm/v1/engine/core.py _process_input_queue"), None),
        (("vllm/v1/engine/core.py reset_mm_cache", "vllm/v1/engine/core.py _process_input_queue"), "elsewhere"),
        (AWAITS_WORKERS, "child"),
        (("threading.py wait", "plugin.py hook", *AWAITS_WORKERS[1:]), "elsewhere"),
        (("threading.py wait", "huggingface_hub/_snapshot_download.py snapshot_download", *LOADS), "download"),
        (LOADS, "weights"),
        (("filelock/_api.py acquire", "flashinfer/jit/core.py build_and_load", *WORKER), "compiler"),
        (("train.py main",), None),
    ],
)
def test_where_a_process_is_in_a_start(places, place):
    assert occupations.start_place(stack_of(*places), is_script=False, has_wait=False) == place


@pytest.mark.parametrize(("function", "place"), [("__init__", "elsewhere"), ("generate", None)])
def test_a_script_is_in_a_start_only_while_it_builds_an_engine(function, place):
    stack = stack_of(f"vllm/entrypoints/llm.py {function}", "train.py main")

    assert occupations.start_place(stack, is_script=True, has_wait=False) == place
