import ast
import importlib.util
import inspect
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import stallscope_probe
from stallscope.sources.folder import JournalFolder
from stallscope_probe.hooks.vllm import identity
from stallscope_probe.imports import when_imported
from stallscope_probe.journal import folder, layout
from stallscope_probe.recording.state import STEPS
from stallscope_probe.wrapping import on_assignment, wrap


def test_the_probe_imports_only_the_standard_library_in_the_syntax_of_python_3_10():
    imported = set()
    for file in Path(stallscope_probe.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)

    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"stallscope_probe"}


def test_a_module_is_hooked_when_it_is_imported_and_not_before(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []

    when_imported("imported_late", lambda module: seen.append(module.value))
    importlib.util.find_spec("imported_late")
    assert seen == []

    module = importlib.import_module("imported_late")
    assert (seen, type(module.__loader__).__name__) == ([7], "SourceFileLoader")


def test_wrapping_twice_changes_nothing_and_a_classmethod_stays_one():
    class Base:
        @classmethod
        def create(cls):
            return [cls]

    class Derived(Base):
        pass

    for _ in range(2):
        wrap(Base, "create", lambda original: lambda cls: [*original(cls), "wrapped"])

    assert Derived.create() == [Derived, "wrapped"]


def test_a_watched_attribute_is_a_plain_one_and_adds_no_method():
    class Wrapper:
        def __getattr__(self, name):
            return "delegated"

    seen, methods = [], inspect.getmembers(Wrapper, inspect.isfunction)
    for _ in range(2):
        on_assignment(STEPS, Wrapper, {"worker": lambda _, value: seen.append(value)})
    wrapper = Wrapper()

    assert (wrapper.worker, hasattr(Wrapper, "worker")) == ("delegated", False)
    wrapper.worker = None
    wrapper.worker = 7
    assert (wrapper.worker, vars(wrapper), seen) == (7, {"worker": 7}, [7])
    del wrapper.worker
    assert (vars(wrapper), inspect.getmembers(Wrapper, inspect.isfunction)) == ({}, methods)


@pytest.mark.parametrize(
    ("setting", "is_on"), [("on", True), ("", True), ("off", False), (" OFF\r", False), ("false", False)]
)
def test_the_probe_can_be_turned_off(monkeypatch, setting, is_on):
    monkeypatch.setenv("STALLSCOPE_PROBE", setting)
    with mock.patch("stallscope_probe.plugin.install") as install:
        stallscope_probe.register()

    assert install.called == is_on


def test_a_front_end_that_inherited_its_launch_starts_its_own_and_says_that_the_probe_is_on(tmp_path):
    program = "import logging, types; from stallscope_probe.hooks.vllm import roles; logging.basicConfig(level='INFO')"
    program += "; roles.adopt_front_end(types.SimpleNamespace())"
    env = {
        "STALLSCOPE_DIR": str(tmp_path),
        "STALLSCOPE_LAUNCH": "inherited",
        "STALLSCOPE_ANNOUNCED_LAUNCH": "inherited",
    }

    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True)

    [[process]] = (each.processes for each in JournalFolder(tmp_path).read().deployments)
    assert (process.identity.root, process.identity.launch == "inherited") == (True, False)
    [line] = done.stderr.splitlines()
    assert all(words in line for words in ("is on", str(tmp_path), "STALLSCOPE_PATCHES=auto", "STALLSCOPE_PROBE=off"))


@pytest.mark.parametrize(
    ("argv", "name"),
    [
        (["vllm", "serve", "m"], "Llama-3-8000"),
        (["vllm", "serve", "m", "--port", "8001", "--port-of-another-kind", "5"], "Llama-3-8001"),
        (["vllm", "serve", "--port=9000", "-h"], "Llama-3-9000"),
        (["/x/api_server.py"], "Llama-3-8000"),
        (["batch.py"], "Llama-3"),
        ([], "Llama-3"),
    ],
)
def test_a_deployments_name(monkeypatch, argv, name):
    monkeypatch.setattr(sys, "argv", argv)
    config = SimpleNamespace(model_config=SimpleNamespace(model="meta/Llama-3/"))

    assert identity.deployment_name(config) == name
    monkeypatch.setenv("STALLSCOPE_DEPLOYMENT", "prod")
    assert identity.deployment_name(config) == "prod"


def test_a_crash_loop_without_a_sidecar_does_not_fill_the_folder(tmp_path, a_job):
    journals = tmp_path / "journals"
    journals.mkdir()
    for number in range(100):
        (journals / f"{number:04}.journal").touch()

    folder.create(str(journals), "9999")

    assert sorted(file.stem for file in journals.iterdir()) == [f"{n:04}" for n in (*range(52, 100), 9999)]


def test_the_last_room_in_dev_shm_is_left_to_vllm(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * layout.SIZE))

    with pytest.raises(OSError, match="vLLM needs what is left"):
        folder._leave_room("/dev/shm")
