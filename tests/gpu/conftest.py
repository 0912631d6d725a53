import contextlib
import importlib.util
import os
import tempfile

import pytest
import torch

from tests.gpu import libraries as stand_in_libraries
from tests.gpu.pairs import Pair
from tests.support.processes import Sidecar, free_port
from tests.vllm.environments import CURRENT

_CAN_RUN_ON_A_GPU = torch.cuda.is_available() and importlib.util.find_spec("vllm")
_NO_GPU = pytest.mark.skipif(not _CAN_RUN_ON_A_GPU, reason="there is no GPU, or no vLLM in this environment")


@pytest.fixture(
    params=[pytest.param("stand-in", marks=pytest.mark.release(CURRENT)), pytest.param("cuda", marks=_NO_GPU)]
)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    return stand_in_libraries.build(tmp_path_factory.mktemp("libraries"))


@pytest.fixture(scope="module")  # idle ranks use CPU, which the later tests need
def pairs(libraries, tmp_path_factory):
    """Gives ranks on the stand-in. Those of the current release last for a file; only one other pair lives."""
    with contextlib.ExitStack() as stack:
        started = {}

        def get(layout, release=CURRENT, ray=False):
            key = layout, release, ray
            if key not in started or any(job.process.poll() is not None for job in started[key].jobs):
                for other in [each for each in started if each[1] != CURRENT]:
                    started.pop(other).close()
                pair = Pair(tmp_path_factory.mktemp(layout), layout, libraries, release, ray=ray)
                started[key] = stack.enter_context(pair)
            return started[key]

        yield get


@pytest.fixture
def journals():
    """Device marks need a tmpfs."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield folder


@pytest.fixture
def watched(request, tmp_path, journals):
    """Gives the ranks a run, with a sidecar on it. The run is `sidecar.run`."""
    with contextlib.ExitStack() as stack:

        def start(device, steps, layout="tp", backend="", folder=journals, **variables):
            env = {**os.environ, "NCCL_RAS_ADDR": f"127.0.0.1:{free_port()}", **variables}
            if device == "stand-in":
                pair, env = request.getfixturevalue("pairs")(layout), env | request.getfixturevalue("libraries")
                env["NVML_STAND_IN_FOLDER"] = str(pair.folder)
            else:
                pair = stack.enter_context(Pair(tmp_path / "ranks", layout))
            sidecar = stack.enter_context(Sidecar(tmp_path, env=env, dir=folder, stall_seconds=1.5))
            sidecar.run = pair.run(steps, folder, backend)
            return sidecar

        yield start
