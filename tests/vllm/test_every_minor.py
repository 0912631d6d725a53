"""The probe's table of names, held against the source in the official wheel of each minor release. Nothing is run."""

import ast
import re
from pathlib import Path

import pytest

from stallscope_probe.hooks.vllm import releases
from tests.vllm import sources

ENGINE, WORKER = "vllm.v1.engine.core", "vllm.v1.worker.gpu_worker"
# By module and class: its methods, and the attributes that it sets. `old|new` is a name that vLLM has changed.
NEEDED = {
    (releases.GROUPS_MODULE, "GroupCoordinator"): ("broadcast_object", "cpu_group", "device_group", "unique_name"),
    (releases.QUEUE_MODULE, "MessageQueue"): ("enqueue", "dequeue", "handle"),
    (releases.REPLIES_MODULE, "WorkerProc"): ("handle_output", "worker_response_mq"),
    (releases.REPLIES_MODULE, "MultiprocExecutor"): ("shutdown", releases.RPC_CALL),
    (releases.FRONT_END_MODULE, "EngineArgs"): ("create_engine_config",),
    (releases.WORKER_WRAPPERS[-1], "WorkerWrapperBase"): ("worker",),
    (releases.CLIENT_MODULE, releases.ASYNC_CLIENT): ("outputs_queue",),
    (releases.COORDINATOR_MODULE, "DPCoordinator"): ("proc",),
    (ENGINE, releases.ENGINES[ENGINE]): ("vllm_config", "scheduler", releases.ENGINE_LOOPS[0], releases.ADMISSION),
    (ENGINE, "EngineCoreProc"): (releases.BUSY_LOOP, "input_queue", "output_queue"),
    (ENGINE, "DPEngineCoreProc"): ("dp_group", "_has_global_unfinished_reqs"),
    (WORKER, "Worker"): (releases.READY_V1, "execute_model", "load_model", "sleep", "wake_up", *releases.STEP_METHODS),
    ("vllm.v1.core.sched.scheduler", "Scheduler"): ("schedule", "requests", "running", "max_num_running_reqs"),
    ("vllm.v1.core.kv_cache_manager", "KVCacheManager"): ("usage",),
    ("vllm.v1.engine.output_processor", "OutputProcessor"): ("add_request",),
    ("vllm.v1.outputs", releases.ASYNC_OUTPUT): ("get_output",),
    ("vllm.forward_context",): ("set_forward_context",),
    ("vllm.v1.request", "Request"): ("num_output_tokens", "num_computed_tokens", "num_preemptions", "priority"),
}
OF_MODEL_RUNNERS = ("_dummy_run", "capture_model")
# These are hooked where a release has them.
OF_SOME_RELEASES = {"cpu_all_reduce_", "eplb_step", "RustFrontendProcessManager"}
NOT_OF_VLLM = {"__init__", "startup"}

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module", params=sources.since("0.13.0"))
def source(request):
    return sources.Source(request.param)


def members(node):
    attributes = (child for child in ast.walk(node) if isinstance(child, ast.Attribute))
    assigned = {attribute.attr for attribute in attributes if isinstance(attribute.ctx, ast.Store)}
    return assigned | {getattr(child, "name", None) for child in node.body}


def test_it_has_what_the_probe_hooks_and_reads(source):
    found = {place: members(node) if (node := source.find(*place)) else set() for place in NEEDED}
    needed = ((place, name) for place, names in NEEDED.items() for name in names)

    assert [(*place, name) for place, name in needed if found[place].isdisjoint(name.split("|"))] == []


def test_every_name_that_is_spelt_out_beside_its_hook_is_checked_here():
    """Most hooks pass over a missing name in silence, so only this file would notice that vLLM has renamed it."""
    files = Path(releases.__file__).parent.glob("*.py")
    hooked = {name for file in files for name in re.findall(r'wrap\w*\(\s*[\w.()]+,\s*"(\w+)"', file.read_text())}
    checked = {spelling for names in NEEDED.values() for name in names for spelling in name.split("|")}

    assert "enqueue" in hooked
    assert hooked - checked - {*OF_MODEL_RUNNERS, *OF_SOME_RELEASES, *NOT_OF_VLLM} == set()


def test_each_model_runner_has_what_the_probe_hooks(source):
    runners = [
        source.find(f"vllm.v1.worker.{name}", "GPUModelRunner") for name in ("gpu_model_runner", "gpu.model_runner")
    ]

    assert any(runners)
    assert all(members(runner) >= set(OF_MODEL_RUNNERS) for runner in runners if runner)


def test_the_communicators_take_their_tensors_where_the_probe_looks(source):
    found = {
        f"{name}.{method}": ([parameter.arg for parameter in function.args.args], call)
        for module, classes in releases.COMMUNICATORS.items()
        for name, (_, calls) in classes.items()
        for method, call in calls.items()
        if (function := source.find(module, name, method))
    }

    assert found.keys() >= {"CudaCommunicator.all_reduce", "PyNcclCommunicator.all_reduce"}
    for name, (parameters, call) in found.items():
        for position, parameter in filter(None, (call.tensor, call.op, call.root, call.sizes)):
            assert parameters[position] == parameter, name


def test_the_socket_threads_wait_in_a_known_way(source):
    for names in (releases.INPUT_THREADS, releases.OUTPUT_THREADS):
        loop = source.find(ENGINE, "EngineCoreProc", names[0])
        assert releases.WAITS_FOR_NEXT & {node.attr for node in ast.walk(loop) if isinstance(node, ast.Attribute)}


def test_an_rpc_has_its_method_where_the_probe_looks(source):
    calls = ast.walk(source.find(releases.REPLIES_MODULE, "MultiprocExecutor", releases.RPC_CALL))
    [message] = (
        node.args[0] for node in calls if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("enqueue")
    )

    assert "method" in ast.unparse(message.elts[releases.RPC_METHOD])


def test_rpcs_without_a_queue_and_rays_variables_pass_where_the_probe_looks(source):
    assert any(source.find(module, releases.RUN_METHOD) for module in releases.RUN_METHOD_MODULES)
    assert ast.unparse(source.find(releases.RAY_VARIABLES_MODULE, releases.RAY_VARIABLES).returns) == "set[str]"


def test_the_actor_of_rays_compiled_graph_has_its_method(source):
    module = ast.walk(source.find("vllm.v1.executor.ray_utils"))
    wrappers = [node for node in module if isinstance(node, ast.ClassDef) and node.name == "RayWorkerWrapper"]

    assert all(releases.RAY_GRAPH_STEP in members(wrapper) for wrapper in wrappers)
    assert bool(wrappers) == bool(source.find("vllm.v1.executor.ray_executor"))


def test_every_way_to_wait_is_classified(source):
    assigned = (node for node in source.find("vllm.v1.request", "RequestStatus").body if isinstance(node, ast.Assign))
    waits = {name for node in assigned if (name := node.targets[0].id).startswith("WAITING_")}

    assert "WAITING_FOR_REMOTE_KVS" in waits
    assert waits <= releases.BLOCKED_STATES | releases.CLIENTS_TURN
