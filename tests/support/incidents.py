"""Stored incidents for the tests of history and of the bug report, made from one of real vLLM."""

import io
import json
import tarfile
from pathlib import Path

from pydantic_core import to_json

FORMATS = Path(__file__).parents[1] / "formats"
DAY = 24 * 3600


def stored_incident(number=0, *, site="forward", rank=1, host="node-1", version="0.35.0", gpu=None):
    """The JSON of an incident as 0.2.0 stored it, `number` days later. Its culprit went wrong in `site`."""
    text = (FORMATS / "2" / "incident.json").read_text()
    if rank != 1:
        text = text.replace("rank1", "rankX").replace("rank0", "rank1").replace("rankX", f"rank{rank}")
    incident = json.loads(text)
    incident |= {"id": f"incident-{number}", "shared_run": f"run-{number}", "opened": 1_800_000_000 + number * DAY}
    diagnosis = incident["diagnosis"]
    diagnosis["findings"][0]["divergence"]["departure"]["call_site"][0]["function"] = site
    diagnosis["deployments"][0]["versions"]["vllm"] = version
    for process in diagnosis["processes"]:
        process["host"] = host
        if gpu and process["name"] == f"rank{rank}":
            process["gpu"] = {"uuid": gpu}
    return incident


def write_bundle(folder, incident):
    folder.mkdir(parents=True, exist_ok=True)
    content, path = to_json(incident, indent=1), folder / f"stallscope-{incident['id']}.tar.gz"
    with tarfile.open(path, "w:gz", compresslevel=6) as bundle:
        entry = tarfile.TarInfo(f"{incident['id']}/incident.json")
        entry.size = len(content)
        bundle.addfile(entry, io.BytesIO(content))
    return path
