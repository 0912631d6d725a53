"""Follows CONTRIBUTING.md's recipe for a new verdict in a copy of the source, with the example as it stands."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WATCH_AN_OLD_REQUEST = """
import json, pathlib, sys
from stallscope_probe.recording import gauges
from tests.support.sidecars import SteppedSidecar
from tests.support.simulation import SimulatedJob

job = SimulatedJob(pathlib.Path(sys.argv[1], "journals"), tp=2).warm()
gauges.set_backlog(job.engines[0].recorder, 1, 0, 601, 0)
sidecar = SteppedSidecar(job)
diagnosis = sidecar.step()
print(json.dumps([diagnosis, sidecar.http.get("/ready").status_code, sidecar.http.get("/metrics").text]))
"""


def insert_after(file, anchor, line):
    text = file.read_text()
    assert anchor in text
    file.write_text(text.replace(anchor, f"{anchor}\n{line}", 1))


@pytest.mark.slow
def test_the_example_verdict_is_reported_and_drains_nothing(tmp_path):
    shutil.copytree(ROOT / "watchdog", source := tmp_path / "source")
    recipe = (ROOT / "CONTRIBUTING.md").read_text().partition("## A new verdict")[2].partition("\n## ")[0]
    model, member = re.search(r"1\. In `(\S+)`, add `(.*?)` to `Verdict`", recipe).groups()
    rule_file, rule = re.search(r"2\. Write `(\S+)`:\n\n +```python\n(.*?) *```", recipe, re.DOTALL).groups()
    table, entry = re.search(r"3\. In `(\S+)`, import it and add `(\S+)` to `SUSPICIONS`", recipe).groups()
    insert_after(source / model, "class Verdict(Code):", f"    {member}")
    insert_after(source / model, "ADVICE = {", f'    Verdict.{member.split()[0]}: "Wait.",')
    (source / rule_file).write_text(textwrap.dedent(rule))
    insert_after(source / table, "rules.verdicts import (", f"    {entry.partition('.')[0]},")
    insert_after(source / table, "Iterable[Cause]], ...] = (", f"    {entry},")

    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (source, ROOT)))}
    output = subprocess.check_output([sys.executable, "-c", WATCH_AN_OLD_REQUEST, tmp_path], env=env)

    diagnosis, ready, metrics = json.loads(output)
    [finding] = diagnosis["findings"]
    assert (finding["verdict"], diagnosis["status"], ready) == ("request_old", "degraded", 200)
    assert f'incident="{finding["incident"]}"' in metrics
