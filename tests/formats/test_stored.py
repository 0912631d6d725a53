"""What released versions stored. Add a folder for each new format, and never change an old one.

Format 1 is a crash of real vLLM 0.35.0 with TP=2, after rank1 all-reduced a tensor of the wrong size. Format 2 is
the same after each rank had made and destroyed 40 groups; its incident, which is of format 1, has events.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from stallscope.incidents.store import IncidentStore
from stallscope.model.diagnosis import DIAGNOSIS, Incident
from stallscope_probe.journal import layout
from tests.support.processes import stallscope

FORMATS = sorted(each for each in Path(__file__).parent.iterdir() if each.name.isdecimal())
EACH_FORMAT = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


def holds(new, old):
    """Fields may be added, and none may be lost or changed."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def test_the_current_formats_are_among_them():
    assert {str(layout.VERSION), str(layout.REUSING_VERSION), str(Incident.format)} <= {each.name for each in FORMATS}


@EACH_FORMAT
def test_the_journals_still_explain_the_crash(tmp_path, folder):
    with tarfile.open(folder / "journals.tar.gz") as journals:
        for member in journals:
            (tmp_path / member.name).write_bytes(journals.extractfile(member).read())

    diagnosis = json.loads(stallscope("diagnose", "--json", "--dir", tmp_path).stdout)

    stored = json.loads((folder / "incident.json").read_text())["diagnosis"]
    assert diagnosis["status"] == "crashed"
    assert holds(diagnosis["findings"][0], {key: stored["findings"][0][key] for key in ("culprits", "divergence")})
    counters = [{key: each[key] for key in ("name", "steps", "collectives")} for each in stored["processes"]]
    assert holds(diagnosis["processes"], counters)


@EACH_FORMAT
def test_the_incident_and_the_bundle_open_whole(tmp_path, folder):
    stored = json.loads((folder / "incident.json").read_text())
    (tmp_path / stored["id"]).mkdir()
    shutil.copy(folder / "incident.json", tmp_path / stored["id"])

    opened = IncidentStore(tmp_path).get(stored["id"])

    assert holds(DIAGNOSIS.dump_python(opened.diagnosis, mode="json"), stored["diagnosis"])
    explained = json.loads(stallscope("explain", "--json", folder / "bundle.tar.gz").stdout)
    assert holds(explained, {**stored["diagnosis"], "events": stored.get("events", [])})
