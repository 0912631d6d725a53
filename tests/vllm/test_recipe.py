"""Follows CONTRIBUTING.md's recipe for a new vLLM release, on a copy of the current one with the example's renames."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap

import pytest

from stallscope.cli import probe_folder
from tests.support.processes import ROOT
from tests.vllm import environments
from tests.vllm.environments import CURRENT

WHAT_IS_HOOKED = """
import json, torch, stallscope_probe
stallscope_probe.register()
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue as Queue
try:
    from vllm.v1.rpc import run_method
except ImportError:
    from vllm.v1.serial_utils import run_method
functions = getattr(Queue, "receive", None) or Queue.dequeue, run_method
print(json.dumps([hasattr(function, "_stallscope") for function in functions]))
"""


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "checkout"
    probe_folder.write(copy / "watchdog")
    for folder in ("tests/support", "tests/vllm"):
        shutil.copytree(ROOT / folder, copy / folder)
    shutil.copy(ROOT / "pyproject.toml", copy)
    return copy


def apply_the_examples(checkout):
    recipe = (ROOT / "CONTRIBUTING.md").read_text().partition("## A new vLLM release")[2].partition("\n## ")[0]
    examples = re.findall(r"`(\S+\.py)`:\n\n +```diff\n(.*?) *```", recipe, re.DOTALL)
    for path, diff in examples:
        lines, file = textwrap.dedent(diff).splitlines(keepends=True), checkout / path
        old, new = ("".join(line[1:] for line in lines if line[0] == sign) for sign in "-+")
        assert file.read_text().count(old) == 1, f"{path} no longer has the example's line"
        file.write_text(file.read_text().replace(old, new))
    return [path for path, _ in examples]


def make_new_release(folder):
    """Its files are links to the current release's, apart from those that change."""
    [package] = environments.folder(CURRENT).glob("lib/python*/site-packages/vllm")
    shutil.copytree(package, folder / "vllm", copy_function=os.symlink, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(package / "v1/serial_utils.py", folder / "vllm/v1/rpc.py")
    for name, old, new in (
        ("distributed/device_communicators/shm_broadcast.py", "dequeue", "receive"),
        ("v1/serial_utils.py", "def run_method", "def _moved_away"),
    ):
        (folder / "vllm" / name).unlink()
        (folder / "vllm" / name).write_text((package / name).read_text().replace(old, new))


def test_the_examples_fit_the_source(checkout):
    assert len(apply_the_examples(checkout)) == 3


@pytest.mark.thorough
@pytest.mark.release(CURRENT)
@pytest.mark.swallows("MessageQueue has no dequeue")
def test_the_check_lists_the_renames_and_the_examples_hook_both_releases(tmp_path, checkout):
    make_new_release(new_release := tmp_path / "cache" / "sources" / CURRENT)

    def check_names():
        command = [sys.executable, "-m", "pytest", "-q", "tests/vllm/test_every_minor.py", "-k", CURRENT]
        env = {**os.environ, "STALLSCOPE_TEST_CACHE": str(tmp_path / "cache"), "PYTHONPATH": str(checkout / "watchdog")}
        return subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True, check=False)

    def hooked(*release):
        env = {**environments.variables(CURRENT), "PYTHONPATH": ":".join(map(str, (checkout / "watchdog", *release)))}
        done = subprocess.run(["python", "-c", WHAT_IS_HOOKED], env=env, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    listed = check_names().stdout
    assert "'dequeue')" in listed
    assert "FAILED tests/vllm/test_every_minor.py::test_rpcs_without_a_queue" in listed
    assert hooked(new_release) == [False, False]

    apply_the_examples(checkout)

    checked = check_names()
    assert checked.returncode == 0, checked.stdout
    assert hooked(new_release) == [True, True]
    assert hooked() == [True, True]
