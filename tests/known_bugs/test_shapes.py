"""Runs each patch's shape check over the source of every minor release, and over each drafter and connector in it.

The classes here have vLLM's own methods, compiled from its files. Nothing of vLLM is imported, so every global name in
those methods is a mock.
"""

import ast
import builtins
import collections
import contextlib
import importlib
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import pytest

from stallscope_probe.bugs import BUGS, facts
from stallscope_probe.bugs.entry import Exposure
from stallscope_probe.patches import drafter_skipped_near_max_len, eagle_dp_dummy_run, gate, kv_null_block, medusa_tp
from stallscope_probe.patches.shape import AlreadyFixed
from tests.vllm import sources

pytestmark = pytest.mark.thorough

RELEASES = sorted({*sources.MINORS, *sources.PATCH_RELEASES}, key=sources.version)
PATCHED = {bug.id: bug for bug in BUGS if bug.patch}
SPECULATIVE_TOKENS = 7


DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
MATCH = "get_num_new_matched_tokens"


def load(source, *names):
    """One module with the functions and classes of these modules, and mocks for all else that they name."""
    namespace = {"__name__": names[-1]}
    for name in filter(source.text, names):
        tree = ast.parse(source.text(name))
        tree.body = [bare(node, namespace) for node in tree.body if isinstance(node, DEFINITIONS)]
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        namespace |= {name: MagicMock() for name in used - namespace.keys() - vars(builtins).keys()}
        file = source.folder / f"{name.replace('.', '/')}.py"
        definitions = dict(namespace)
        exec(compile(ast.fix_missing_locations(tree), file, "exec"), definitions)
        namespace.update({node.name: definitions[node.name] for node in tree.body})
    module = ModuleType(names[-1])
    vars(module).update({name: value for name, value in namespace.items() if not isinstance(value, MagicMock)})
    constants = (node for node in source.find(names[-1]).body if isinstance(node, ast.Assign))
    vars(module).update({ast.unparse(node.targets[0]): None for node in constants})
    return module


def bare(node, known):
    """Strips a definition of all that would run as it is defined."""
    node.decorator_list = [name for name in node.decorator_list if ast.unparse(name) in ("classmethod", "staticmethod")]
    if isinstance(node, ast.ClassDef):
        node.keywords, node.bases = [], [base for base in node.bases if known.get(ast.unparse(base)) is not None]
        node.bases = [base for base in node.bases if not isinstance(known[ast.unparse(base)], MagicMock)]
        node.body = [bare(child, known) for child in node.body if isinstance(child, DEFINITIONS)] or [ast.Pass()]
        known[node.name] = type
    else:
        node.returns = None
        for parameter in ast.walk(node.args):
            parameter.annotation = None
    return node


def blank(kind, **attributes):
    instance = object.__new__(kind)
    vars(instance).update(attributes)
    return instance


def drafters(source):
    """The classes that run EAGLE, MTP, DFlash or a draft model."""
    names = ("llm_base_proposer", "eagle", "draft_model", "dflash", "gemma4", "step3p5")
    modules = [f"vllm.v1.spec_decode.{name}" for name in names if source.text(f"vllm.v1.spec_decode.{name}")]
    found = {name: kind for name, kind in vars(load(source, *modules)).items() if name.endswith("Proposer")}
    in_release = {
        node.name
        for file in source.folder.glob("vllm/v1/spec_decode/*.py")
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ClassDef) and {*map(ast.unparse, node.bases)} & found.keys()
    }
    assert in_release <= found.keys(), "this release has a drafter that the test does not load"
    return [kind for name, kind in found.items() if name != "SpecDecodeBaseProposer"]


def drafting_workers(source, install):
    runner = load(source, "vllm.v1.worker.gpu_model_runner").GPUModelRunner
    return [SimpleNamespace(model_runner=blank(runner, drafter=blank(kind))) for kind in drafters(source)]


def external_workers(source, install):
    for name in ("llm_engine", "core", "core_client"):
        install(f"vllm.v1.engine.{name}")
    module = "vllm.v1.worker.gpu_model_runner" if source.version < (0, 12) else "vllm.v1.worker.gpu.model_runner"
    runner = blank(load(source, module).GPUModelRunner)
    return [blank(load(source, "vllm.v1.worker.gpu_worker").Worker, model_runner=runner)]


def engines(*classes):
    def build(source, install):
        install(kv_null_block.SCRIPT_MODULE)
        kind = load(source, "vllm.v1.core.sched.scheduler").Scheduler
        made = source.find("vllm.v1.core.sched.scheduler", "Scheduler", "__init__")
        assigned = {
            node.attr: None
            for node in ast.walk(made)
            if isinstance(getattr(node, "ctx", 0), ast.Store) and isinstance(node, ast.Attribute)
        }
        config = SimpleNamespace(scheduler_config=SimpleNamespace(get_scheduler_cls=lambda: kind))
        module = load(source, "vllm.v1.engine.core")
        return [blank(getattr(module, name), scheduler=blank(kind, **assigned), vllm_config=config) for name in classes]

    return build


def only_needs(module, host=None):
    def build(source, install):
        install(module)
        return [host]

    return build


def ranked_workers(source, install):
    base = source.find("vllm.v1.worker.worker_base", "WorkerBase", "__init__")
    assert "self.rank = rank" in ast.unparse(base)
    return [blank(load(source, "vllm.v1.worker.gpu_worker").Worker, rank=1)]


DRAFTING = {"tp": 1, "dp": 2, "spec_method": "eagle", "spec_tokens": 3, "runner": "v1"}
# By bug: a config that has it, what its patch is given, and whether the fixing release's code must read as fixed.
CASES = {
    "medusa-tp": ({"spec_method": "medusa", "draft_tp": 2, "runner": "v0"}, only_needs(medusa_tp.MODULE, {}), False),
    "eagle-dp-dummy-run": (DRAFTING, drafting_workers, True),
    "drafter-skipped-near-max-len": (DRAFTING, drafting_workers, True),
    "dp-dynamic-draft-count": (DRAFTING | {"dynamic_drafts": True}, engines("DPEngineCoreProc"), False),
    "external-launcher-empty-step": ({"executor": "external_launcher", "dp": 2}, external_workers, True),
    "dp-duplicate-resume": ({"dp": 2, "moe": True}, engines("DPEngineCoreProc"), True),
    "shm-lost-wakeup": ({"executor": "mp"}, only_needs("vllm.distributed.device_communicators.shm_broadcast"), True),
    "worker-error-unreported": ({"executor": "mp", "tp": 2}, ranked_workers, False),
    "kv-null-block": (
        {"kv_is_tight": True, "full_attention_only": True},
        engines("EngineCore", "EngineCoreProc", "DPEngineCoreProc"),
        False,
    ),
    "kv-load-draft-blocks": ({"kv_connector": "MultiConnector", "spec_method": "mtp"}, engines("EngineCoreProc"), True),
    "flashinfer-autotune-cache": (
        {"device": "cuda", "moe": True, "tp": 2, "autotunes": True},
        only_needs("vllm.model_executor.warmup.kernel_warmup"),
        True,
    ),
}


def affected(bug):
    return [release for release in RELEASES if PATCHED[bug].exposure(release) is Exposure.AFFECTED]


def check_shape_of(bug):
    return importlib.import_module(f"stallscope_probe.patches.{bug.replace('-', '_')}").check_shape


@pytest.fixture
def hosts(monkeypatch):
    def build(bug, release):
        source = sources.Source(release)
        return CASES[bug][1](source, lambda name: monkeypatch.setitem(sys.modules, name, load(source, name)))

    return build


@pytest.mark.parametrize(("bug", "release"), [(bug, release) for bug in PATCHED for release in affected(bug)])
def test_the_shape_fits_exactly_where_check_says_patched(hosts, bug, release):
    asked = (PATCHED[bug], CASES[bug][0], release, {"STALLSCOPE_PATCHES": bug})
    before_launch = gate.decide(*asked)
    misfits = []

    for host in (built := hosts(bug, release)):
        try:
            check_shape_of(bug)(host)
        except Exception as error:
            misfits.append(repr(error))

    assert built
    assert before_launch.state == ("refused" if misfits else "applied"), misfits


@pytest.mark.parametrize("bug", [bug for bug in PATCHED if CASES[bug][2]])
def test_the_code_of_the_fixing_release_reads_as_fixed(hosts, bug):
    fixed = RELEASES[RELEASES.index(affected(bug)[-1]) + 1]

    for host in hosts(bug, fixed):
        with pytest.raises(AlreadyFixed):
            check_shape_of(bug)(host)


def test_a_fix_that_is_an_attribute_of_the_scheduler_reads_as_fixed_too(hosts):
    with pytest.raises(AlreadyFixed):
        check_shape_of("kv-load-draft-blocks")(*hosts("kv-load-draft-blocks", "0.32.0"))


def counting_drafter(kind, is_parallel):
    """A drafter whose own `dummy_run` runs, and counts its forward passes."""
    sizes = {"num_speculative_tokens": SPECULATIVE_TOKENS, "max_query_tokens": 8, "use_cuda_graph": False}
    mocks = collections.defaultdict(MagicMock)
    counting = type(kind.__name__, (kind,), {"__getattr__": lambda drafter, name: mocks[name]})
    drafter = blank(counting, parallel_drafting=is_parallel, **sizes)
    for name in ("_get_positions", "_get_slot_mapping"):
        setattr(drafter, name, MagicMock())
    drafter._pad_batch_across_dp = lambda *args, **kwargs: (1, None)
    drafter._determine_batch_execution_and_padding = lambda *args, **kwargs: (None, 1, None)
    drafter.cudagraph_dispatcher = MagicMock(**{"dispatch.return_value": (None, SimpleNamespace(num_tokens=1))})
    drafter.passes = 0

    def set_forward_context(*args, **kwargs):
        drafter.passes += 1
        return contextlib.nullcontext()

    kind.dummy_run.__globals__["set_forward_context"] = set_forward_context
    return drafter


@pytest.mark.parametrize("release", affected("drafter-skipped-near-max-len"))
def test_a_rank_that_skips_its_drafter_matches_its_peers_wherever_the_patch_goes_on(release):
    source = sources.Source(release)
    for worker in drafting_workers(source, None):
        kind = type(worker.model_runner.drafter)
        can_be_parallel = source.version >= (0, 16)
        for is_parallel in [True] if kind.__name__ == "DFlashProposer" else [False, True][: 1 + can_be_parallel]:
            drafter = counting_drafter(kind, is_parallel)
            runner = blank(type(worker.model_runner), drafter=drafter, eplb_step=lambda is_dummy: None)
            drafter_skipped_near_max_len.apply(SimpleNamespace(model_runner=runner))

            runner.eplb_step()

            config = DRAFTING | {"drafts_in_parallel": is_parallel}
            is_applied = gate.decide(PATCHED["drafter-skipped-near-max-len"], config, release, {}).state == "applied"
            assert (drafter.passes == (1 if is_parallel else SPECULATIVE_TOKENS)) == is_applied, kind.__name__


@pytest.mark.parametrize("release", affected("eagle-dp-dummy-run")[1:])  # 0.8 has no dummy run
def test_an_idle_rank_makes_as_many_passes_as_its_peers(release):
    [worker] = drafting_workers(sources.Source(release), None)
    drafter = worker.model_runner.drafter = counting_drafter(type(worker.model_runner.drafter), is_parallel=False)
    eagle_dp_dummy_run.apply(worker)

    drafter.dummy_run(1)

    assert drafter.passes == SPECULATIVE_TOKENS


@pytest.mark.parametrize("release", affected("medusa-tp"))
def test_vllm_builds_the_medusa_heads_for_one_rank(release):
    worker = load(sources.Source(release), medusa_tp.MODULE).SpecDecodeWorker
    names = worker.create_worker.__globals__
    heads = MagicMock(**{"hf_config.model_type": "medusa"})
    shared = SimpleNamespace(tensor_parallel_size=2, pipeline_parallel_size=1, world_size=2)
    draft = {"model_config": heads, "parallel_config": shared}
    if "vllm_config" in ast.unparse(
        sources.Source(release).find(medusa_tp.MODULE, "SpecDecodeWorker", "create_worker")
    ):
        draft = {"vllm_config": SimpleNamespace(**draft)}
    arguments = dict.fromkeys(worker.create_worker.__code__.co_varnames[1 : worker.create_worker.__code__.co_argcount])
    arguments["draft_worker_kwargs"] = {**draft, "ngram_prompt_lookup_max": 0, "ngram_prompt_lookup_min": 0}
    arguments |= {"scorer_worker": MagicMock(parallel_config=shared), "disable_mqa_scorer": True}
    arguments["draft_token_acceptance_method"] = "rejection_sampler"
    names["SpecDecodeWorker"] = MagicMock()
    assert PATCHED["medusa-tp"].fits(medusa_tp.config_of(arguments))

    medusa_tp.apply(arguments)
    worker.create_worker(
        **{name: arguments[name] for name in arguments if name in worker.create_worker.__code__.co_varnames}
    )

    names["SmallerTpProposerWorker"].maybe_wrap_worker.assert_called_once_with(names["MedusaWorker"].return_value, 1, 2)
    assert shared.tensor_parallel_size == 2


def connectors(source):
    """Each registered connector, and whether any code in its package can ask for an asynchronous load."""
    factory = source.find("vllm.distributed.kv_transfer.kv_connector.factory")
    calls = (node for node in ast.walk(factory) if isinstance(node, ast.Call))
    for call in (call for call in calls if ast.unparse(call.func).endswith(".register_connector")):
        name, module, _ = map(ast.literal_eval, call.args)
        methods = [node for node in ast.walk(source.find(module)) if getattr(node, "name", "") == MATCH]
        answers = [node.value for method in methods for node in ast.walk(method) if isinstance(node, ast.Return)]
        passes_on = (f"self.connector_scheduler.{MATCH}(request, num_computed_tokens)",) * (len(methods) > 1)
        flags = {ast.unparse(answer.elts[1] if isinstance(answer, ast.Tuple) else answer) for answer in answers}
        yield name, flags.difference(passes_on) != {"False"}


@pytest.mark.parametrize("release", affected("kv-load-draft-blocks"))
def test_every_connector_that_can_load_asynchronously_has_the_load_bugs(release):
    found = dict(connectors(sources.Source(release)))

    assert found["MultiConnector"]
    assert {name: facts.derived({"kv_connector": name}, release)["loads_kv"] for name in found} == found


@pytest.mark.parametrize("release", affected("kv-null-block"))
def test_the_front_ends_have_what_refuses_a_prompt_in_time(release):
    source = sources.Source(release)
    for module, name in (("llm_engine", "LLMEngine"), ("async_llm", "AsyncLLM")):
        add_request = ast.unparse(source.find(f"vllm.v1.engine.{module}", name, "add_request"))
        registered = min(
            add_request.find(call) % len(add_request) for call in ("processor.add_request", "._add_request")
        )
        assert add_request.index("self.input_processor.assign_request_id(request)") < registered
    assert isinstance(source.find("vllm.v1.engine.async_llm", "AsyncLLM", "get_supported_tasks"), ast.AsyncFunctionDef)
    assert source.find("vllm.v1.engine.core_client", "SyncMPClient", "call_utility")
    assert source.find("vllm.v1.engine.core_client", "AsyncMPClient", "call_utility_async")
    [function] = filter(None, (source.find(module, "get_max_tokens") for module in kv_null_block.MAX_TOKENS_MODULES))
    assert function.args.args[2].arg == "input_length"
