"""What release 0.1.0 offered to programs still works. released_names.json comes from its commit, c9c6df3."""

import functools
import importlib
import json
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from stallscope import api
from stallscope_probe import moved
from tests.compatibility.list_names import parameters
from tests.probeless.explaining import SAMPLES, files_of
from tests.sidecars import with_wrong_dtype

RELEASED = json.loads(Path(__file__).with_name("released_names.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore:.*Only stallscope.api:DeprecationWarning")


def takes(new, old):
    """Every old call still binds: the same names in the same places, and a default for whatever was added."""
    new, old = new.split(), old.split()
    by_name = {each.rstrip("="): each for each in new}
    positions = [[each.rstrip("=") for each in side if each[0] != "*"] for side in (old, new)]
    kept = all(by_name.get(each.rstrip("=")) in (each, f"{each}=") for each in old)
    added = {each for name, each in by_name.items() if name not in {each.rstrip("=") for each in old}}
    return kept and positions[1][: len(positions[0])] == positions[0] and all(each.endswith("=") for each in added)


def test_the_check_of_parameters_can_fail():
    assert takes("a b= c= *d=", "a b")
    assert not any(takes(new, "a b=") for new in ("a", "a b", "b= a", "a c=", "a b= c", "a *b="))


@pytest.mark.parametrize("module", RELEASED)
def test_every_name_imports_from_its_old_path_and_takes_its_old_arguments(module):
    for name, old in RELEASED[module].items():
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            found = functools.reduce(getattr, name.split("."), importlib.import_module(module))

        assert old is None or takes(parameters(found), old), (name, parameters(found), old)
        has_moved = module in moved.MODULES or f"{module}.{name.partition('.')[0]}" in moved.NAMES
        assert [each.category for each in warned if "stallscope.api" in str(each.message)] == [
            DeprecationWarning
        ] * has_moved


def test_the_table_holds_only_released_names():
    assert moved.MODULES.keys() <= RELEASED.keys()
    imported = {"stallscope.rules.Scene"}
    assert moved.NAMES.keys() <= {f"{module}.{name}" for module in RELEASED for name in RELEASED[module]} | imported


def test_nothing_is_imported_or_warned_of_until_an_old_name_is_used():
    program = """
import sys, stallscope.hindsight.cast, stallscope_probe.state
assert not [name for name in sys.modules if ".probeless" in name or ".recording" in name]
import stallscope.api, stallscope.cli.main, stallscope.cli.serving
from stallscope.rules import Scene
"""
    command = [sys.executable, "-W", "always::DeprecationWarning", "-c", program]

    stderr = subprocess.run(command, capture_output=True, text=True, check=True).stderr

    [warning] = {line for line in stderr.splitlines() if "stallscope.api" in line}
    assert warning.startswith("<string>:5: DeprecationWarning: stallscope.rules.Scene is now")


def test_a_program_that_ran_a_sidecar(a_job, tmp_path):
    from stallscope.incidents.ledger import Ledger
    from stallscope.watch.readings import Readings

    from stallscope import known_bugs, rules
    from stallscope.incidents.store import IncidentStore
    from stallscope.rules import collective_mismatch
    from stallscope.sources.folder import JournalFolder
    from stallscope.watch import reports
    from stallscope.watch.sidecar import Sidecar

    job = with_wrong_dtype(a_job(tp=2))
    readings = Readings(folder=JournalFolder(job.folder), limits=rules.Limits(), roster=None)
    sidecar = Sidecar(readings=readings, ledger=Ledger(IncidentStore(tmp_path / "state")))
    with job.locks():
        sidecar.poll()
        [scene] = readings.next()

    findings = known_bugs.name(scene.now, rules.findings_of(scene=scene))
    assessment = reports.Assessment(
        scene=scene, findings=findings, status=rules.status_of(scene, findings), evidence=None
    )
    assert (isinstance(scene, rules.Scene), assessment.scene, len(scene.partings)) == (True, scene, 1)
    assert [cause.finding for cause in collective_mismatch.find(scene=scene)] == findings
    assert (sidecar.diagnosis().findings[0].culprits, readings.mesh.roster.followers) == (("rank1",), {})
    assert known_bugs.signatures.medusa_tp(findings[0].divergence, {}) == ()


def test_a_program_that_read_dumps():
    from stallscope.hindsight import cast, conclusion
    from stallscope.hindsight.reconstruction import Reconstruction
    from stallscope.known_bugs.signatures import CATALOGUE
    from stallscope.model.testimony import merged
    from stallscope.sources.text import inputs

    from stallscope import rules

    files = files_of(SAMPLES / "cases" / "captured-medusa-0.6.3")
    testimony = merged(inputs.read(file.open("rb"), str(file), id)[0] for file in files)

    found = conclusion.conclude(testimony=testimony, limits=rules.Limits())
    deployment = Reconstruction(cast.cast_of(testimony), testimony, {}, 60).deployment("vllm", {})
    [cause, *_] = rules.findings_of(rules.Scene(deployment, deployment))

    assert (found.findings, [actor.name for actor in found.actors]) == (api.explain(files).findings, ["rank0", "rank1"])
    assert [(bug.id, blamed) for bug, fits in CATALOGUE if (blamed := fits(cause.divergence, {}))] == [
        ("medusa-tp", ["rank0"])
    ]
