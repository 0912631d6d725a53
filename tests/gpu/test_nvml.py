"""The real pynvml over the stand-in library, in a process of its own since a library stays loaded."""

import json
import sys

import pytest

from tests.support.processes import output

READ = """
import dataclasses, json, pathlib, os, sys
from stallscope.evidence import nvml
from stallscope.evidence.errors import SourceFailed
card, *states = sys.argv[1:]
for state in states:
    pathlib.Path(os.environ["NVML_STAND_IN_FOLDER"], f"gpu{card}").write_text(state)
    try:
        found = {**dataclasses.asdict(nvml.read(f"GPU-stand-in-{card}")), "use": nvml.use(f"GPU-stand-in-{card}")}
    except SourceFailed as failure:
        found = str(failure)
print(json.dumps(found))
"""


@pytest.fixture
def last_reading(libraries, tmp_path):
    """Reads a card once in each of the given states."""
    variables = {**libraries, "NVML_STAND_IN_FOLDER": str(tmp_path)}
    return lambda card, *states: json.loads(output(sys.executable, "-c", READ, str(card), *states, **variables))


def test_a_gpu_that_falls_off_the_bus_is_lost_and_keeps_its_xids(last_reading):
    gpu = last_reading(1, "works", "lost", "lost")

    assert gpu["lost"]
    assert gpu["xids"] == {"74": 1, "79": 1}
    assert (gpu["utilization"], gpu["use"]) == (None, None)


def test_a_gpu_that_was_lost_before_its_first_reading_points_to_the_kernels_log(last_reading):
    assert "fallen off the bus; `dmesg` names it, with Xid 79" in last_reading(1, "lost")


def test_a_gpu_that_fails_every_query_is_a_failed_source_unless_it_has_xids(last_reading):
    assert "NVML failed (Unknown Error)" in last_reading(0, "works", "unknown")
    assert last_reading(1, "works", "unknown")["xids"] == {"74": 1}


@pytest.mark.parametrize(
    ("card", "errors"), [(0, None), (1, 4), (2, 4), (3, 4)], ids=["no-nvlink", "hopper", "blackwell", "ampere"]
)
def test_each_generations_nvlink_errors_are_counted_once(last_reading, card, errors):
    assert last_reading(card, "idle")["nvlink_errors"] == errors


@pytest.mark.parametrize(("state", "use"), [("idle", "idle"), ("spins", "spinning"), ("works", "working")])
def test_memory_activity_tells_work_from_a_wait(last_reading, state, use):
    assert last_reading(0, state)["use"] == use
