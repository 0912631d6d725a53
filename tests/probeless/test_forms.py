"""No way of cutting, reordering or saving the log of a fault makes it healthy."""

import json
from unittest import mock

import pytest

from stallscope.probeless.explain import of_files
from stallscope.probeless.text import files, timeline
from tests.probeless.explaining import CASES, files_of, unwrapped
from tests.support.log_forms import FAITHFUL, LOSSY, saved


def verdict_of(case):
    return json.loads((case / "expect.json").read_text())["verdict"]


def is_a_log_alone(case):
    """Stacks have no times by which to restore their order, and prose around a log is never in a log store."""
    text = unwrapped(files_of(case)[0])
    return len(files_of(case)) == 1 and "Thread " not in text and "```" not in text


LOGS = [case for case in CASES if is_a_log_alone(case)]
FAULTS = [case for case in CASES if verdict_of(case) != "healthy" and "across-months" not in case.name]


def lines_of(case):
    return "".join(map(unwrapped, files_of(case))).splitlines()


def gist(paths):
    diagnosis = of_files(list(map(str, paths)))
    return diagnosis.status, [(finding.verdict, finding.culprits, finding.known_bug) for finding in diagnosis.findings]


@pytest.mark.parametrize("case", LOGS, ids=lambda case: case.name)
def test_a_faithful_form_changes_nothing(tmp_path, case):
    found = {name: gist(saved(tmp_path, form(lines_of(case)))) for name, form in FAITHFUL.items()}

    assert found == dict.fromkeys(FAITHFUL, gist(files_of(case)))


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.name)
def test_no_form_of_a_fault_is_healthy(tmp_path, case):
    forms = {**FAITHFUL, **LOSSY}

    assert [name for name, form in forms.items() if gist(saved(tmp_path, form(lines_of(case))))[0] == "healthy"] == []


@pytest.mark.parametrize("case", [case for case in FAULTS if case in LOGS], ids=lambda case: case.name)
def test_no_tail_of_a_fault_is_healthy(tmp_path, case):
    lines = lines_of(case)

    tails = {count: gist(saved(tmp_path, {"v.log": "\n".join(lines[-count:])})) for count in range(1, len(lines))}

    assert [count for count, (status, _) in tails.items() if status == "healthy"] == []


@pytest.mark.parametrize("case", LOGS, ids=lambda case: case.name)
def test_the_middle_of_a_long_log_is_read_too(tmp_path, case):
    noise = [f"sidecar: heartbeat {number} of a process that says nothing of vLLM" for number in range(400)]
    paths = saved(tmp_path, {"v.log": "\n".join([*noise, *lines_of(case), *noise])})

    with mock.patch.object(timeline, "WHOLE_LINES", 5), mock.patch.object(files, "PIECE_SIZE", 20000):
        assert gist(paths) == gist(files_of(case))
