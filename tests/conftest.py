import contextlib
import itertools

import pytest

from tests.support.processes import require
from tests.support.simulation import SimulatedJob
from tests.support.swallowed_errors import SwallowedErrors
from tests.vllm import environments

with contextlib.suppress(ImportError):  # tests/gpu runs without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "swallows(words): expects the swallowed errors whose log messages have them")
    config.addinivalue_line("filterwarnings", "error::pytest.PytestUnhandledThreadExceptionWarning")
    config.pluginmanager.register(SwallowedErrors())


def pytest_addoption(parser):
    default = f"{environments.CURRENT},{environments.COMPILING}"
    parser.addoption("--releases", default=default, help="vLLM releases: current, all, none, or a list with commas.")
    parser.addoption("--skip-thorough", action="store_true", help="Leave out what only `scripts/test --release` runs.")


def pytest_collection_modifyitems(config, items):
    wanted = environments.chosen(config.getoption("--releases"))

    def is_left_out(item):
        if config.getoption("--skip-thorough") and item.get_closest_marker("thorough"):
            return True
        return (release := item.get_closest_marker("release")) and release.args[0] not in wanted

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = itertools.filterfalse(is_left_out, items)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        require(mark.args[0], **mark.kwargs)


@pytest.fixture(autouse=True)
def _environment_of_release(request):
    if mark := request.node.get_closest_marker("release"):
        environments.build(mark.args[0])


@pytest.fixture
def a_job(tmp_path):
    jobs = []

    def start(**layout):
        jobs.append(SimulatedJob(tmp_path / "journals", **layout))
        return jobs[-1]

    yield start
    for job in jobs:
        job.close()
