"""What a stack or a child's name says of a process that is quiet for a good reason: it compiles, or meets a trainer."""

import re

from stallscope.model.snapshot import Stack
from stallscope.vllm import frames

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


def _has(pattern: re.Pattern[str], stack: Stack) -> bool:
    return any(pattern.search(f"{frame.file}:{frames.bare(frame)}") for frame in stack)


def is_in_compiler(stack: Stack) -> bool:
    return _has(_COMPILER_FILE, tuple(frame for frame in stack if frames.bare(frame) not in _RUNNERS))


def runs_compiler(stack: Stack) -> bool:
    """CPU time that is used here is a compiler's work."""
    return is_in_compiler(stack) and not _has(_WAITS, stack[:2])


def is_compiler(program: str) -> bool:
    return bool(_COMPILER.fullmatch(program))


def awaits_child(stack: Stack) -> bool:
    return any(frame.file.endswith("/subprocess.py") for frame in stack[:3])


def is_meeting(stack: Stack) -> bool:
    """Only the frames beneath the call site count: a weight transfer also calls the model's own loaders."""
    site = frames.own_work(stack)
    return _has(_MEETING, stack[: stack.index(site[0])] if site else stack)
