"""What a stack says that its process is doing. Only names are read, never line numbers."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stallscope.model.snapshot import ENGINE_GROUP, Doing, Frame, Stack
from stallscope_probe.hooks.vllm import releases
from stallscope_probe.recording import call_sites

_COLLECTIVE = re.compile(
    r"_?(?:cpu_)?(all_?reduce|all_?gather|reduce_scatter|all_to_all|broadcast|gather|barrier|dispatch|combine)"
)
_TRANSFER = re.compile(r"i?(send|recv)(_object|_tensor_dict)?$|wait_for_comm$")
_DEVICE = re.compile(r"synchronize$|^_to_list$|^cu(da)?\w*(Synchronize|Memcpy)|^_pythonize|^_get_sample_results")
_PLUMBING = re.compile(
    r"(?:^|/)(?:torch/|vllm/distributed/(?!eplb)|(?:contextlib|typing_extensions|(?:_py_)?warnings)\.py)"
)
_WAITING = re.compile(
    r"(?:^|/)(?:(?:asyncio|concurrent|multiprocessing|uvloop|zmq)/|(?:queue|selectors|socket|subprocess|threading)\.py$)"
)
_BATCH_SYNC = frozenset(
    {"num_tokens_across_dp", "coordinate_batch_across_dp", "_run_ar", "sync_cudagraph_and_dp_padding"}
)
_DP_FINISH = frozenset({"has_unfinished_dp", "sync_dp_state", "_has_global_unfinished_reqs"})
_START_UP = frozenset(
    {
        "init_device",
        "load_model",
        "determine_available_memory",
        "determine_num_available_blocks",
        "_initialize_kv_caches",
    }
    | {"compile_or_warm_up_model", "initialize_cache", "wait_for_ready", "wait_until_ready", "init_process_group"}
)
_RENDEZVOUS = frozenset(
    {"init_process_group", "_create_c10d_store", "_tcp_rendezvous_handler", "_new_process_group_helper"}
    | {"ncclCommInitRank", "ncclCommInitRankConfig"}
)
_CONNECTING = _RENDEZVOUS | {"init_distributed_environment", "initialize_model_parallel", "init_model_parallel_group"}
_RAY_WAIT = re.compile(r"(?:^|/)ray/(?:experimental/|dag/|_private/worker\.py)|python/ray/")
_WORKER_LOOPS = frozenset({"worker_busy_loop", "worker_main", "_run_worker_process", "start_worker_execution_loop"})
_WORKER_FILE = re.compile(r"(?:^|/)worker/|spec_decode/|(?:^|/)model_executor/")
_AT_WORK = ("/model_executor/", "/sample/", "cuda_graph", "cudagraph", "/attention/")
# The worker's methods in which the probe counts it as busy.
_WORKER_METHODS = frozenset(
    {"execute_model", releases.READY_V0, releases.READY_V1, *releases.START_UP_METHODS, *releases.STEP_METHODS}
)
# By a file that only that model runner has. The first that is found counts.
_RUNNERS = {"v1/worker/gpu/model_runner.py": "v2", "v1/worker/gpu_model_runner.py": "v1"}


class Place(NamedTuple):
    doing: Doing
    group: str = ""
    kind: str = ""
    purpose: str = ""
    """For the two all-reduces that DP ranks make, which differ in size."""
    site: Stack = ()
    is_drafting: bool = False
    is_starting: bool = False


def bare(frame: Frame) -> str:
    """Newer py-spy puts the class in front."""
    return frame.function.rpartition(".")[2]


def is_vllm(frame: Frame) -> bool:
    return "vllm/" in frame.file and not call_sites.is_own(frame.file)


def site_packages(stack: Stack) -> str | None:
    """The folder that vLLM is installed in."""
    return next(
        (frame.file.rpartition("/vllm/")[0] for frame in filter(is_vllm, stack) if "-packages/vllm/" in frame.file),
        None,
    )


def runner(stacks: Iterable[Stack]) -> str | None:
    files = {frame.file for stack in stacks for frame in stack}
    found = next((name for end, name in _RUNNERS.items() if any(file.endswith(end) for file in files)), None)
    has_v0_worker = any(file.endswith("vllm/worker/worker_base.py") for file in files)
    return found or ("v0" if has_v0_worker and not any("vllm/v1/" in file for file in files) else None)


def is_in_worker_method(stack: Stack) -> bool:
    return not _WORKER_METHODS.isdisjoint(map(bare, stack))


def runs_the_model(frame: Frame) -> bool:
    is_around_it = "synchronize" in frame.function or "prepare_inputs" in frame.function
    return is_around_it or any(part in frame.file for part in _AT_WORK)


def is_in_engine_loop(stack: Stack) -> bool:
    return "run_busy_loop" in map(bare, stack)


def awaits_a_request(threads: Sequence[Stack]) -> bool:
    """Whether an engine blocks on its input queue, which it does only while it has no request."""
    return of(threads).doing == "idle" and "get" in map(bare, threads[0])


def operation_kind(name: str) -> str:
    """`_ALLGATHER_BASE` and `nccl:all_gather_into_tensor_coalesced` are both `all_gather`."""
    bare = name.rpartition(":")[2].lower().replace("_", "")
    kinds = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
    return (
        "barrier" if "barrier" in bare else next((k for k in kinds if bare.startswith(k.replace("_", ""))), bare[:40])
    )


def own_frames(stack: Stack) -> Stack:
    """The stack without the frames that a forked process inherited from its parent."""
    forked = next((i for i, frame in enumerate(stack) if frame.file.endswith("popen_fork.py")), len(stack))
    return stack[:forked]


def roles(stack: Stack) -> set[str]:
    stack = own_frames(stack)
    names, found = {bare(frame) for frame in stack}, set()
    if names & _WORKER_LOOPS:
        return {"worker"}
    if any(_WORKER_FILE.search(frame.file) or frame.file.endswith("uniproc_executor.py") for frame in stack):
        found.add("worker")
    if names & {"run_busy_loop", "run_engine_core", "_process_input_queue"}:
        found.add("engine")
    elif any(frame.file.endswith("llm_engine.py") for frame in stack) and "get_output" not in map(bare, stack[:4]):
        found |= {"engine", "worker"}  # V0's driver, or a rank under the external launcher
    elif "run_engine_loop" in names:
        found |= {"engine", "worker"}
    return found


def main_thread(threads: Sequence[Stack]) -> Stack:
    """V0's server and Ray run steps off the main thread."""
    return next((thread for thread in threads if "execute_model" in map(bare, own_frames(thread))), threads[0])


def of(threads: Sequence[Stack]) -> Place:
    stack = own_frames(main_thread(threads))
    place = _of_stack(stack)._replace(is_starting=is_in_start_up(stack))
    # Under async scheduling another thread waits for the GPU, while the main one is back at its queue.
    copying = (each for each in threads[1:] if "get_output" in map(bare, each) and _of_stack(each).doing == "device")
    if place.doing in ("awaits_rpc", "awaits_reply", "busy") and "execute_model" not in map(bare, stack):
        return next((_of_stack(each) for each in copying), place)
    return place


def awaits_workers(stack: Stack) -> bool:
    """Whether an engine's traceback ends in its wait for the workers: on a queue, or inside Ray."""
    inner = itertools.takewhile(lambda frame: not is_vllm(frame), stack)
    is_in_ray = any(_RAY_WAIT.search(frame.file) for frame in inner)
    return "worker" not in roles(stack) and (is_in_ray or _of_stack(stack[:16]).doing == "awaits_reply")


def is_wait(stack: Stack) -> bool:
    """Whether a traceback ends in a wait for another process."""
    is_in_ray = any(_RAY_WAIT.search(frame.file) for frame in stack[:1])
    return is_in_ray or _of_stack(stack[:16]).doing in ("awaits_reply", "collective", "transfer", "rendezvous")


def is_connecting(stack: Stack) -> bool:
    """Whether a rank is setting up its process groups and their communicators."""
    stack = own_frames(stack)
    return any(bare(f) in _CONNECTING or (bare(f) == "__init__" and f.file.endswith("pynccl.py")) for f in stack)


def is_in_start_up(stack: Stack) -> bool:
    return not _START_UP.isdisjoint(map(bare, own_frames(stack)))


def is_in_a_step(stack: Stack) -> bool:
    """Start-up runs the model too."""
    names = {bare(frame) for frame in own_frames(stack)}
    return bool(names & {"execute_model", "sample_tokens", "run_busy_loop"}) and not is_in_start_up(stack)


def _of_stack(stack: Stack) -> Place:
    names, site = [bare(frame) for frame in stack], call_site(stack)
    inner = stack[: stack.index(site[0])] if site else stack
    if "broadcast_object" in names:
        return Place("collective", "tp", "broadcast_object", site=site)
    if "dequeue" in names or "acquire_read" in names or "get_response" in names:
        is_worker = "worker" in roles(stack) and "get_response" not in names
        return Place("awaits_rpc" if is_worker else "awaits_reply")
    if "_process_input_queue" in names or _is_between_jobs(stack, names):
        return Place("idle")
    if _RENDEZVOUS.intersection(names):
        return Place("rendezvous", site=site)
    if any(_DEVICE.search(name) for name in names[: len(inner) + 1]):
        return Place("device", site=site)
    return _talking(stack, names, inner, site) or Place("busy", site=site)


def _talking(stack: Stack, names: list[str], inner: Stack, site: Stack) -> Place | None:
    is_drafting = any("spec_decode/" in frame.file for frame in stack)
    kinds = [found[1] for frame in inner if "distributed" in frame.file and (found := _COLLECTIVE.match(bare(frame)))]
    # A traceback may have been trimmed to vLLM's own frames.
    is_in_it = bool(kinds) or (bool(names) and names[0] in _BATCH_SYNC | _DP_FINISH)
    if is_in_it and _DP_FINISH.intersection(names):
        group = "dp" if any(frame.file.endswith("llm_engine.py") for frame in stack) else ENGINE_GROUP
        return Place("collective", group, "all_reduce", "finish", site)
    if is_in_it and _BATCH_SYNC.intersection(names):
        return Place("collective", "dp", "all_reduce", "batch", site, is_drafting)
    if any(_TRANSFER.match(bare(frame)) for frame in inner if "distributed" in frame.file):
        return Place("transfer", "pp", site=site)
    if not kinds:
        return None
    is_between_experts = any(re.search(r"all2all|/eplb/|prepare_finalize", frame.file) for frame in stack)
    return Place("collective", "ep" if is_between_experts else "tp", operation_kind(kinds[0]), site=site)


def _is_between_jobs(stack: Stack, names: list[str]) -> bool:
    """V0's worker waits for a task, or its driver for a request."""
    own = next((name for frame, name in zip(stack, names, strict=True) if is_vllm(frame)), None)
    return own in ("_run_worker_process", "run_engine_loop")


def call_site(stack: Stack) -> Stack:
    """As the probe has it: the innermost frame that is not plumbing, and its nearest caller in another file."""
    callers = [frame for frame in stack if not _is_plumbing(frame)]
    return (*callers[:1], *[frame for frame in callers if frame.file != callers[0].file][:1])


def own_work(stack: Stack) -> Stack:
    """The call site of whatever a thread does, past the libraries in which every thread waits."""
    return call_site(tuple(frame for frame in stack if not _WAITING.search(frame.file)))


def _is_plumbing(frame: Frame) -> bool:
    return bool(_PLUMBING.search(frame.file) or _COLLECTIVE.fullmatch(bare(frame))) or call_sites.is_own(frame.file)


def anchor(threads: Sequence[Stack]) -> Stack:
    """The stack from vLLM's own logic outwards. The frames inside that change even while a wait spins."""
    stack = own_frames(main_thread(threads))
    is_logic = [(is_vllm(frame) and "vllm/distributed/" not in frame.file) for frame in stack]
    return stack[is_logic.index(True) :] if any(is_logic) else ()
