"""What its stack and its children say that a quiet process is doing: compiling, meeting others, or starting."""

import re
from collections.abc import Sequence

from stallscope.model.snapshot import Frame, Stack, StartPlace
from stallscope.vllm import frames, processes
from stallscope_probe.recording import call_sites

# Compiled code runs beneath other files of Dynamo and Inductor, so only those that compile are listed.
_COMPILER_FILE = re.compile(
    r"/torch/(?:_dynamo/(?:convert_frame|symbolic_convert|output_graph|guards|variables/)|utils/cpp_extension"
    r"|_inductor/(?:compile_fx|codecache|async_compile|graph|scheduler|codegen/|select_algorithm|cpp_builder))"
    r"|/triton/(?:compiler/|backends/\w+/compiler|runtime/(?:build|autotuner))|/triton_heuristics\.py:.*(?:compile|tune)"
    r"|/flashinfer/jit/|/numba/core/compiler|/base_dsl/compiler|/tilelang/(?:cache|engine)/"
)
_RUNNERS = frozenset({"__call__", "run", "deferred_cudagraphify"})  # in those files too, these may run compiled code
_COMPILER = re.compile(
    r"nvcc|cicc|ptxas|cudafe\+\+|hipcc|cc1(?:plus)?|(?:.+-)?(?:gcc|g\+\+|c\+\+|clang(?:\+\+)?)(?:-\d+)?|ninja"
)
# These burn CPU, or let NCCL's threads burn it, while they wait. Loading a kernel waits for the GPU.
_WAITS = re.compile(r"/filelock/|/file_baton\.py|:(?:synchronize|_init_handles)$")
_MEETING = re.compile(
    r"/torch/distributed/rendezvous\.py|:(?:_new_process_group_helper|init_process_group)$"
    r"|/vllm/distributed/(?:utils\.py:(?!cpu_all_reduce|sched_yield)|weight_transfer/|.*/pynccl\.py:(?:__init__|_init_comm))"
)
_RAY_DAEMON = re.compile(
    r"/ray/(?:core/|dashboard/|autoscaler/|_private/(?!workers/))|^ray-dashboard|^ray::(?:IDLE|Dashboard|RuntimeEnv)"
)

# The libraries in which one process waits for another. The frame that calls into them tells for what.
_WAITING_LIBRARY = re.compile(
    r"/(?:asyncio|concurrent|multiprocessing|uvloop|zmq|ray|torch/distributed)/"
    r"|/(?:contextlib|queue|selectors|socket|subprocess|threading)\.py$|/torch/(?:_ops|utils/_contextlib)\.py$"
)
# Each is matched against that frame and the library's frames beneath it. The first that matches counts.
_START_WAITS = (
    (StartPlace.NCCL_START, re.compile(r":ncclCommInitRank\w*$|/pynccl\.py:(?:__init__|_init_comm)$")),
    (StartPlace.RAY_PLACEMENT, re.compile(r":_wait_until_pg_ready$|/ray/util/placement_group\.py")),
    (
        StartPlace.RENDEZVOUS,
        re.compile(
            r"/torch/distributed/rendezvous\.py|:(?:_new_process_group_helper|init_process_group)$"
            r"|/vllm/distributed/utils\.py:(?:create\w*|barrier|\w+_obj|\w*init\w*process_group)$"
        ),
    ),
    (StartPlace.CHILD, re.compile(r"/subprocess\.py|/multiprocessing/connection\.py|:wait_for_engine_startup$")),
    (StartPlace.EVENT_LOOP, re.compile(r"/asyncio/|/uvloop/")),
    (
        StartPlace.OTHER_PROCESS,
        re.compile(
            r"/(?:zmq|ray|torch/distributed)/|/multiprocessing/queues\.py"
            r"|/shm_broadcast\.py:(?:wait\w*|_wait\w*|acquire_\w+|dequeue|recv)$"
            r"|/vllm/v1/engine/core\.py:__init__$"  # a DP engine waits there until the coordinator has heard from all
        ),
    ),
)
_START_WORK = (
    (StartPlace.DOWNLOAD, re.compile(r"/huggingface_hub/|/modelscope/|:download_\w+$")),
    (StartPlace.WEIGHTS, re.compile(r":(?:load_model|load_weights)$")),
)
_BUILDS_AN_ENGINE = re.compile(r"/vllm/.*:(?:__init__|create_engine_config)$")


def _has(pattern: re.Pattern[str], stack: Stack) -> bool:
    return any(pattern.search(f"{frame.file}:{frames.bare(frame)}") for frame in stack)


def is_in_compiler(stack: Stack) -> bool:
    return _has(_COMPILER_FILE, tuple(frame for frame in stack if frames.bare(frame) not in _RUNNERS))


def runs_compiler(stack: Stack) -> bool:
    """CPU time that is used here is a compiler's work."""
    return is_in_compiler(stack) and not may_spin(stack)


def may_spin(stack: Stack) -> bool:
    return _has(_WAITS, stack[:2])


def is_compiler(program: str) -> bool:
    return bool(_COMPILER.fullmatch(program))


def awaits_child(stack: Stack) -> bool:
    return any(frame.file.endswith("/subprocess.py") for frame in stack[:3])


def is_meeting(stack: Stack) -> bool:
    """Only the frames beneath the call site count: a weight transfer also calls the model's own loaders."""
    site = frames.own_work(stack)
    return _has(_MEETING, stack[: stack.index(site[0])] if site else stack)


def is_ray_daemon(command: str) -> bool:
    """Ray's own processes are never quite idle, so what they use is no sign of vLLM's work."""
    return bool(_RAY_DAEMON.search(command))


def is_awaited(command: Sequence[str], stack: Stack) -> bool:
    """Whether a parent with this stack waits for that child to start or end. The Rust front end is no such child."""
    if not command or processes.BYSTANDER.search(" ".join(command)):
        return False
    return awaits_child(stack) or bool(re.search(r"^VLLM::|python[\d.]*$", command[0]))


def may_have_children(stack: Stack) -> bool:
    """Whether the work of this stack may be done by a child process that never gets a journal."""
    return awaits_child(stack) or is_in_compiler(stack)


def start_place(stack: Stack, *, is_script: bool, has_wait: bool) -> StartPlace | None:
    """Where a process is in vLLM's start. None for an engine that is idle, and while a script runs its own code.

    `has_wait` says that the probe has seen it begin to wait for another process.
    """
    stack = tuple(frame for frame in frames.own_frames(stack) if not call_sites.is_own(frame.file))
    if not stack:  # the probe has been unable to note one
        return StartPlace.OTHER_PROCESS if has_wait else None if is_script else StartPlace.ELSEWHERE
    if not (_has(_BUILDS_AN_ENGINE, stack) if is_script else any(map(frames.is_vllm, stack))):
        return None
    if is_in_compiler(stack):
        return StartPlace.COMPILER
    caller = next((frame for frame in stack if not _is_waiting_library(frame)), stack[-1])
    if frames.bare(caller) == "_process_input_queue":
        return None
    inner = stack[: stack.index(caller) + 1]
    waits = (place for place, pattern in _START_WAITS if _has(pattern, inner))
    if wait := next(waits, StartPlace.OTHER_PROCESS if has_wait and frames.is_vllm(caller) else None):
        return wait
    return next((place for place, pattern in _START_WORK if _has(pattern, stack)), StartPlace.ELSEWHERE)


def _is_waiting_library(frame: Frame) -> bool:
    return bool(_WAITING_LIBRARY.search(frame.file)) and not frames.is_vllm(frame)
