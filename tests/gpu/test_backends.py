"""Every way in which a wheel of vLLM's can communicate on CUDA is hooked, or is a blind spot where it is used."""

import ast
import json
import re
import subprocess
import typing

import pytest
import torch

from stallscope.cli import probe_folder
from stallscope_probe.hooks.torch.c10d import C10D_COLLECTIVES
from stallscope_probe.hooks.vllm import releases
from tests.vllm import environments
from tests.vllm.environments import CURRENT
from tests.vllm.known_bugs import on

on_each_wheel = on(CURRENT, "0.19.1+cpu", "0.27.1+cpu")

COLLECTIVE = re.compile(r"(\w+_)?(all_?reduce|all_gatherv?|reduce_scatterv?|all_to_all\w*|gather|broadcast|scatter)")
NOT_ON_CUDA = re.compile(r"cpu|xpu|tpu|aiter|rocm|/amd/|ray_communicator|shm_")
# They launch nothing themselves, or are reached only through a method that is hooked.
PASS_ON = {
    "CudaCommunicator": {"custom_all_gather", "custom_reduce_scatter", "broadcast"},
    "CustomAllreduce": {"all_reduce"},
    "DeviceCommunicatorBase": None,
    "NCCLLibrary": None,
}
# By `--all2all-backend`: the class in which it dispatches.
DISPATCHES_IN = {
    **dict.fromkeys(("naive", "allgather_reducescatter"), "MoEPrepareAndFinalizeNaiveDPEPModular"),
    **dict.fromkeys(("mori", "mori_high_throughput", "mori_low_latency"), "MoriPrepareAndFinalize"),
    **dict.fromkeys(
        ("flashinfer_all2allv", "flashinfer_nvlink_two_sided"), "FlashInferNVLinkTwoSidedPrepareAndFinalize"
    ),
    "flashinfer_nvlink_one_sided": "FlashInferNVLinkOneSidedPrepareAndFinalize",
    "deepep_high_throughput": "DeepEPHTPrepareAndFinalize",
    "deepep_low_latency": "DeepEPLLPrepareAndFinalize",
    "deepep_v2": "DeepEPV2PrepareAndFinalize",
    "moonep": "MoonEPPrepareAndFinalize",
    "mooncake_ep": "MooncakeEPPrepareAndFinalize",
    "nixl_ep": "NixlEPPrepareAndFinalize",
    "alltoall_batched": "AllToAllBatchedPrepareAndFinalize",
}
PEER_MEMORY = re.compile(r"cudaIpcOpenMemHandle|cuMemImport|cuMulticast|flashinfer\.comm|get_fi_ar\w*workspace")
# They only set up memory for others, or read tables that no peer waits on.
ISSUE_NO_COLLECTIVE = re.compile(r"engram|vmm_driver|kernel_warmup|utils/flashinfer\.py|kv_transfer|weight_transfer")


def sources(release, pattern="**/*.py"):
    [package] = environments.folder(release).glob("lib/python*/site-packages/vllm")
    names = ((f"/vllm/{file.relative_to(package)}", file) for file in package.glob(pattern))
    return {name: file.read_text() for name, file in names if not NOT_ON_CUDA.search(name)}


def classes(texts):
    return [node for text in texts for node in ast.parse(text).body if isinstance(node, ast.ClassDef)]


@on_each_wheel
def test_every_collective_of_every_communicator_is_in_the_table(release):
    hooked = {name: set(calls) for each in releases.COMMUNICATORS.values() for name, (_, calls) in each.items()}
    found = {
        (node.name, method.name)
        for node in classes(sources(release, "distributed/device_communicators/*.py").values())
        for method in node.body
        if isinstance(method, ast.FunctionDef) and COLLECTIVE.fullmatch(method.name)
        if not method.name.startswith(("_", "should_", "init_")) and PASS_ON.get(node.name, ()) is not None
    }

    assert ("PyNcclCommunicator", "all_gatherv") in found
    assert {each for each in found if each[1] not in {*hooked.get(each[0], ()), *PASS_ON.get(each[0], ())}} == set()


@on_each_wheel
def test_every_all_to_all_is_in_the_table(release):
    known = {*releases.ALL_TO_ALL_KERNELS, *releases.WITHOUT_OWN_ALL_TO_ALL}
    [config] = sources(release, "config/parallel.py").values()
    backends = set(
        typing.get_args(eval(re.search(r"All2AllBackend = (Literal\[.*?\])", config, re.S)[1], vars(typing)))
    )
    ways = classes(
        text for text in sources(release).values() if re.search(r"class \w+\([\w.]*PrepareAndFinalize", text)
    )
    direct = {
        node.name for node in ways if any(".FusedMoEPrepareAndFinalize" in ast.unparse(each) for each in node.bases)
    }

    # vLLM turns the last two into one of the others.
    assert backends - DISPATCHES_IN.keys() <= {releases.ALL_TO_ALL_IN_EXPERTS, "auto", "pplx"}
    assert {"DeepEPLLPrepareAndFinalize"} <= direct <= known
    assert set(DISPATCHES_IN.values()) <= known


@on(CURRENT)
def test_every_file_that_reaches_a_peers_memory_is_hooked_or_listed(release):
    users = {name: text for name, text in sources(release).items() if PEER_MEMORY.search(text)}

    assert len(users) > 10
    assert [
        name
        for name, text in users.items()
        if not name[1:].replace("/", ".").startswith(tuple(releases.OWN_KERNELS))
        if not any(part in name for part in releases.HOOKED_USERS_OF_PEER_MEMORY)
        if "symm_mem.rendezvous(" not in text and not ISSUE_NO_COLLECTIVE.search(name)
    ] == []


@pytest.mark.thorough
@on(CURRENT)
def test_kernels_of_their_own_are_blind_spots_only_where_they_are_used(release, tmp_path):
    probe_folder.write(tmp_path / "probe")
    env = {**environments.variables(release), "STALLSCOPE_DIR": str(tmp_path / "journals")}
    env["PYTHONPATH"] += f":{tmp_path / 'probe'}"

    program = environments.HERE / "programs" / "own_kernels.py"
    done = subprocess.run(["python", program], env=env, capture_output=True, text=True, check=False)

    assert done.returncode == 0, done.stderr
    usual, *used = json.loads(done.stdout.splitlines()[-1])
    assert usual == []
    assert [re.search(r"kernels (?:that|of) (\S+)", text)[1] for [text] in used] == [
        "common/ops/sequence_parallel.py",
        "deep_gemm/mega/__init__.py",
        "vllm.models.muse_spark.nvidia",
        "vllm.distributed.pp_transport.copy_engine",
    ]


def test_every_collective_that_torch_calls_is_in_the_table():
    called = set(re.findall(r"= group\.(\w+)\(", open(torch.distributed.distributed_c10d.__file__).read()))  # noqa: SIM115

    assert "allreduce" in called
    assert called - C10D_COLLECTIVES.keys() <= {"_end_coalescing", "_get_backend", "rank", "size", "recv_anysource"}
    assert C10D_COLLECTIVES["gather_single"] == ("gather", 1, 2)  # torch 2.14 calls it with (output, input, options)
