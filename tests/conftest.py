import contextlib
import os
import shutil

import pytest

from tests.support.simulation import Job
from tests.vllm import environments

with contextlib.suppress(ImportError):  # tests/gpu runs without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    default = f"{environments.CURRENT},{environments.COMPILING}"
    parser.addoption("--releases", default=default, help="The vLLM releases to test on, with commas.")


def pytest_collection_modifyitems(config, items):
    wanted = set(config.getoption("--releases").split(","))
    left_out = [item for item in items if (mark := item.get_closest_marker("release")) and mark.args[0] not in wanted]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        if not mark.kwargs.get("found", shutil.which(mark.args[0])):
            leave = pytest.fail if os.environ.get("STALLSCOPE_TEST_EVERYTHING") else pytest.skip
            leave(f"{mark.args[0]} is not installed; .ci/run shows how to get it")


@pytest.fixture(autouse=True)
def _environment_of_release(request):
    if mark := request.node.get_closest_marker("release"):
        environments.build(mark.args[0])


@pytest.fixture
def a_job(tmp_path):
    jobs = []

    def start(**layout):
        jobs.append(Job(tmp_path / "journals", **layout))
        return jobs[-1]

    yield start
    for job in jobs:
        job.close()
