"""Logs of real vLLM beside the sidecar's verdicts. `explain` may say less than the probe did, and never another thing.

record.py says how they were made.
"""

import gzip
import json

import pytest

from stallscope.probeless.explain import of_files
from tests.probeless.explaining import SAMPLES
from tests.support.log_forms import FAITHFUL, LOSSY, saved

NAMES = sorted(file.stem for file in (SAMPLES / "live").glob("*.json"))
STOPPED = ("faults-that-clear", "scheduler")
BROKEN = [name for name in NAMES if name not in STOPPED]
FORMS = {"as it is": lambda lines: {"v.log": "\n".join(lines)}, **FAITHFUL}


def in_ci(forms, *names):
    return [
        pytest.param(form, marks=[] if form in names else [pytest.mark.thorough, pytest.mark.slow]) for form in forms
    ]


def recording(name):
    text = gzip.decompress((SAMPLES / "live" / f"{name}.log.gz").read_bytes()).decode()
    return text.split("\n")[:-1], json.loads((SAMPLES / "live" / f"{name}.json").read_text())


def without_the_sidecar(lines):
    return [line for line in lines if '"incident"' not in line and "stallscope" not in line]


def explained(folder, lines, form=FORMS["as it is"]):
    return of_files(list(map(str, saved(folder, form(lines)))))


def assert_agrees(diagnosis, fault):
    """A stall without a culprit only says that a rank hangs, which is less than any verdict."""
    for finding in diagnosis.findings:
        assert finding.verdict == fault["verdict"] or (finding.verdict, finding.culprits) == ("rank_stalled", ())
        assert set(finding.culprits) <= set(fault["culprits"])


@pytest.mark.parametrize("form", in_ci(FORMS, "as it is", "journalctl -r"))
@pytest.mark.parametrize("name", BROKEN)
def test_the_sidecars_own_lines_give_its_verdict(tmp_path, name, form):
    lines, [*_, fault] = recording(name)

    [finding] = explained(tmp_path, lines, FORMS[form]).findings

    assert (finding.verdict, list(finding.culprits)) == (fault["verdict"], fault["culprits"])


ALONE = {
    "data-parallel": ("unknown", None, None),
    "no_rendezvous": ("unknown", None, None),
    "raise": ("crashed", "rank_failed", ("rank1",)),
    "sigkill": ("crashed", "rank_failed", ("rank1",)),
    "skip_all_reduce": ("hung", "rank_stalled", ()),
    "wrong_size": ("crashed", "collective_mismatch", ()),
    **dict.fromkeys(STOPPED, ("healthy", None, None)),
}


@pytest.mark.parametrize("form", in_ci(FORMS, "as it is", "tac", "rotated"))
@pytest.mark.parametrize("name", NAMES)
def test_vllms_lines_alone(tmp_path, name, form):
    diagnosis = explained(tmp_path, without_the_sidecar(recording(name)[0]), FORMS[form])

    [cause] = [(finding.verdict, finding.culprits) for finding in diagnosis.findings] or [(None, None)]
    assert (diagnosis.status, *cause) == ALONE[name]


@pytest.mark.parametrize("name", STOPPED)
def test_faults_that_cleared_and_a_stop_leave_no_finding(tmp_path, name):
    assert explained(tmp_path, recording(name)[0]).status == "healthy"


@pytest.mark.parametrize("form", in_ci(LOSSY, "shuffled 0"))
@pytest.mark.parametrize("name", BROKEN)
def test_no_damaged_form_of_a_fault_is_healthy(tmp_path, name, form):
    lines, [*_, fault] = recording(name)

    diagnosis = explained(tmp_path, without_the_sidecar(lines), LOSSY[form])

    assert diagnosis.status != "healthy"
    assert_agrees(diagnosis, fault)


@pytest.mark.parametrize("step", [61, pytest.param(1, marks=[pytest.mark.thorough, pytest.mark.slow])])
@pytest.mark.parametrize("name", NAMES)
def test_cut_off_at_any_line(tmp_path, name, step):
    lines, events = recording(name)
    for end in range(2, len(lines) + 1, step):
        faults = [event for event in events if "fault" in event and event["after_line"] <= end]
        whole, alone = explained(tmp_path, lines[:end]), explained(tmp_path, without_the_sidecar(lines[:end]))
        for diagnosis in (whole, alone):
            assert faults or not diagnosis.findings, end
            assert_agrees(diagnosis, faults[-1] if faults else {})
        if faults and faults[-1]["found_at_line"] <= end <= faults[-1]["until_line"]:
            assert whole.findings, end


@pytest.mark.parametrize("step", [61, pytest.param(1, marks=[pytest.mark.thorough, pytest.mark.slow])])
@pytest.mark.parametrize("name", NAMES)
def test_begun_at_any_line(tmp_path, name, step):
    lines, [*_, last] = recording(name)
    lines = without_the_sidecar(lines)
    for first in range(0, len(lines) - 1, step):
        diagnosis = explained(tmp_path, lines[first:])

        if name in STOPPED:
            assert not diagnosis.findings, first
        else:
            assert diagnosis.status != "healthy", first
            assert_agrees(diagnosis, last)
