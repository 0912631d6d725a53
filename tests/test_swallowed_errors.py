"""The suite's own guard: an error that the probe or the sidecar swallows fails the test in which it happens."""

import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

TESTS = """
import subprocess
import sys
from unittest import mock

import pytest

from stallscope_probe.journal.layout import Blind
from stallscope_probe.recording.state import Switch
from tests.support.processes import Job
from tests.support.sidecars import SteppedSidecar

BROKEN_HOOK = "from stallscope_probe.recording.state import STEPS; STEPS.fail(KeyError())"
BROKEN_PLUGIN = "import sys, stallscope_probe as probe; sys.modules['stallscope_probe.plugin'] = None; probe.register()"
OTHERS_ERROR = "from stallscope_probe.hooks.vllm.stops import failures; failures(lambda: 1 / 0)()"


def test_bad_hook_here():
    Switch(Blind.STEPS).fail(KeyError())


def test_bad_hook_in_a_job(tmp_path):
    Job([sys.executable, "-c", BROKEN_HOOK], tmp_path / "log").wait()


@pytest.mark.parametrize("captured", [True, False])
def test_bad_plugin_in_a_child(captured):
    subprocess.run([sys.executable, "-c", BROKEN_PLUGIN], capture_output=captured, check=True)


def test_bad_rule_in_the_sidecar(a_job):
    sidecar = SteppedSidecar(a_job(tp=2).warm())
    with mock.patch("stallscope.rules.divergence.first_difference.__code__", (lambda *_, **__: 1 / 0).__code__):
        sidecar.step()


@pytest.mark.swallows("no longer recording queues")
def test_bad_hook_that_is_not_the_expected_one():
    Switch(Blind.STEPS).fail(KeyError())


@pytest.mark.swallows("no longer recording steps")
def test_good_if_it_is_expected():
    Switch(Blind.STEPS).fail(KeyError())


def test_good_if_the_error_only_passes_through_a_hook(tmp_path):
    assert Job([sys.executable, "-c", OTHERS_ERROR], tmp_path / "log").wait() == 1
"""


@pytest.mark.slow
def test_a_swallowed_error_fails_its_test_and_no_other(tmp_path):
    (tmp_path / "test_cases.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-v", tmp_path / "test_cases.py"]

    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    outcomes = re.findall(r"::test_(bad|good)\S+ (PASSED|FAILED|ERROR) ", done.stdout)
    assert outcomes == [("bad", "FAILED")] * 6 + [("good", "PASSED")] * 2, done.stdout
    assert done.stdout.count("\nThe probe or the sidecar swallowed an error") == 6
