"""Follows CONTRIBUTING.md's recipe for a new known bug in a copy of the source, with the examples as they stand."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from stallscope_probe.bugs import BUGS

ROOT = Path(__file__).parents[2]
START_A_WORKER = """
import sys
from types import SimpleNamespace

from stallscope_probe.patches import rollout


class Worker:
    reuses_buffers = True
    vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(tensor_parallel_size=2))

    def load_model(self):
        pass

    def execute_model(self):
        return self.reuses_buffers


sys.modules["vllm"], worker = SimpleNamespace(__version__=sys.argv[1]), Worker()
rollout.adopt_worker(worker)
worker.load_model()
print(worker.execute_model())
"""


@pytest.fixture(scope="module")
def run_in_copy(tmp_path_factory):
    copy = tmp_path_factory.mktemp("recipe")
    shutil.copytree(ROOT / "watchdog", copy, dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/known_bugs", copy / "tests/known_bugs")
    (copy / "docs").mkdir()
    (copy / "start_a_worker.py").write_text(START_A_WORKER)
    recipe = (ROOT / "CONTRIBUTING.md").read_text().partition("## A new known bug")[2].partition("\n## ")[0]
    (table, entry), (patch_file, patch) = re.findall(r"`(\S+\.py)`:\n\n +```python\n(.*?) *```", recipe, re.DOTALL)
    other_entries = (copy / table).read_text().removesuffix(")\n")
    (copy / table).write_text(other_entries + textwrap.dedent(entry).removeprefix("BUGS = (\n"))
    (copy / patch_file).write_text(textwrap.dedent(patch))

    def run(*arguments, **variables):
        env = {**os.environ, "PYTHONPATH": str(copy), **variables}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=copy, env=env, capture_output=True, text=True, check=False)
        assert "Traceback" not in done.stderr
        return done.stdout

    run.folder = copy
    return run


@pytest.mark.parametrize(("patches", "exposure"), [("auto", "patched"), ("off", "exposed")])
def test_check_lists_the_new_bug(run_in_copy, patches, exposure):
    check = ("-m", "stallscope", "check", "--json", "--vllm", "0.35.0", "--", "vllm", "serve", "model", "-tp", "2")

    found = {bug["id"]: bug for bug in json.loads(run_in_copy(*check, STALLSCOPE_PATCHES=patches))["bugs"]}

    assert found["stale-buffer"]["exposure"] == exposure
    assert found["stale-buffer"]["fixed_in"] == "0.36.0"


@pytest.mark.parametrize(("version", "reuses_buffers"), [("0.35.0", "False"), ("0.36.0", "True")])
def test_the_probe_patches_the_affected_releases(run_in_copy, version, reuses_buffers):
    assert run_in_copy("start_a_worker.py", version).strip() == reuses_buffers


def test_the_page_gains_the_new_bug_and_loses_none(run_in_copy):
    run_in_copy("-m", "tests.known_bugs.page")

    page = (run_in_copy.folder / "docs/known-bugs.md").read_text()

    assert set(re.findall(r"(?m)^## (\S+)$", page)) == {"stale-buffer", *(bug.id for bug in BUGS)}
