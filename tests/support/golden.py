"""Compares diagnoses with those saved in tests/golden, so that no change of an answer goes unnoticed.

To accept a change, run the failing tests with UPDATE_GOLDEN=1, without `-n`, and read the difference in git.
"""

import json
import os
import re
from pathlib import Path

from stallscope.model.diagnosis import DIAGNOSIS

FOLDER = Path(__file__).parents[1] / "golden"
_OF_FINDING = ("verdict", "confidence", "culprits", "waiting", "known_bug", "outlived", "summary")
_OF_DEPLOYMENT = ("status", "ready", "phase", "replicas", "unready_replicas")
_MEASURED_SECONDS = re.compile(r"\d+ s\b")


def lines_of(diagnosis):
    """The parts of a diagnosis, or of its JSON, that are the same in every run."""
    found = diagnosis if isinstance(diagnosis, dict) else DIAGNOSIS.dump_python(diagnosis, mode="json")
    lines = [
        found["status"],
        *(_fields(deployment, _OF_DEPLOYMENT) for deployment in found["deployments"]),
        *(_fields(finding, _OF_FINDING) for finding in found["findings"]),
        " ".join(["blind spots:", *(spot["code"] for spot in found["blind_spot_details"])]),
        "; ".join(f"{p['name']} ({p['phase']}) {p['activity']}" for p in found["processes"]),
    ]
    return [_MEASURED_SECONDS.sub("N s", line) for line in lines]


def _fields(part, names):
    return " ".join(f"{name}={part[name]}" for name in names if part[name] not in (None, [], {}))


def check(file_name, key, lines):
    """A key that was never saved passes, so a new test needs no golden diagnosis."""
    file = FOLDER / f"{file_name}.json"
    saved = json.loads(file.read_text()) if file.exists() else {}
    if os.environ.get("UPDATE_GOLDEN"):
        file.write_text(json.dumps({**saved, key: lines}, indent=1, sort_keys=True) + "\n")
    elif key in saved:
        assert lines == saved[key], "The diagnosis has changed. tests/support/golden.py says how to accept that."
