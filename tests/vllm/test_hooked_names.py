"""The GPU paths cannot run here, so the probe's table of them is held against the official wheels."""

import json
import subprocess

import pytest

from stallscope.cli import probe_folder
from stallscope_probe.hooks.vllm import releases
from tests.vllm import environments
from tests.vllm.environments import CURRENT
from tests.vllm.known_bugs import on

# vLLM passes it by position.
OLDER_NAMES = {("PyNcclCommunicator.all_reduce", "tensor"): "in_tensor"}
CALLS = {
    f"{name}.{method}": call
    for classes in releases.COMMUNICATORS.values()
    for name, (_, calls) in classes.items()
    for method, call in calls.items()
}


def printed_by(program, folder, release):
    probe_folder.write(folder)
    env = environments.variables(release)
    env["PYTHONPATH"] += f":{folder}"
    command = ["python", environments.HERE / "programs" / program]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.thorough
@on(CURRENT, "0.12.0")
def test_what_is_hooked_still_subclasses_pickles_and_shows_its_signature(tmp_path, release):
    found = printed_by("hooked_copies.py", tmp_path, release)

    assert found["failed"] == []
    assert {"WorkerWrapperBase", "EngineCore", "ProcessGroup.allreduce"} <= set(found["checked"])


@on(CURRENT, "0.6.3.post1", "0.9.2", "0.10.2", "0.11.0", "0.11.1", "0.12.0", "0.19.1+cpu", "0.27.1+cpu", "0.36.0")
def test_every_hooked_name_and_parameter_is_the_wheels(tmp_path, release):
    found = printed_by("hooked_names.py", tmp_path, release)

    present = {name: function for name, function in found["functions"].items() if function}
    assert found["failure"] is None
    assert all(found["has_attribute"].values())
    assert all(function["hooked"] for function in present.values())
    assert present.keys() >= {"CUDAGraph.replay", "PyNcclCommunicator.all_reduce", "CustomAllreduce.custom_all_reduce"}
    if release == CURRENT:
        assert present.keys() >= {*CALLS, *(f"{releases.MOE_KERNEL}.{name}" for name in releases.MOE_CALLS)}
    for name in CALLS.keys() & present.keys():
        for position, parameter in filter(
            None, (CALLS[name].tensor, CALLS[name].op, CALLS[name].root, CALLS[name].sizes)
        ):
            actual = present[name]["takes"][position]
            assert OLDER_NAMES.get((name, actual), actual) == parameter, name
