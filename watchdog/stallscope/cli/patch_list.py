"""`stallscope patches`."""

import json
from dataclasses import asdict

from stallscope import reports
from stallscope.settings import Settings
from stallscope.sources.folder import JournalFolder
from stallscope_exporters.report import plain
from stallscope_probe.bugs import BUGS


def render(settings: Settings, *, as_json: bool) -> str:
    deployments = JournalFolder(settings.dir).read().deployments
    living = [each for each in deployments if each.is_alive]
    states = [patch for deployment in living for patch in reports.patches(deployment)]
    entries, lines = [], []
    for bug, does in ((bug, bug.patch.does) for bug in BUGS if bug.patch):
        facts = {
            "bug": bug.title,
            "releases": bug.releases,
            "config": bug.needs,
            "patch": f"The patch {does}.",
            "fix": bug.fix,
            "workaround": bug.workaround,
        }
        here = [patch for patch in states if patch.id == bug.id]
        entries.append({"id": bug.id, **facts, "states": [asdict(patch) for patch in here]})
        lines += [bug.id, *(f"  {name:<11} {text}" for name, text in facts.items())]
        lines += [*(plain(f"  in {patch.deployment}: {patch.state} ({patch.reason})") for patch in here), ""]
    return json.dumps({"patches": entries}, indent=2) if as_json else "\n".join(lines).rstrip()
