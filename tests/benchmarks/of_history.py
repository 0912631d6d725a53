import json
import subprocess
import sys
import time

from tests.benchmarks.rows import Row
from tests.support.incidents import stored_incident, write_bundle
from tests.support.processes import STALLSCOPE

BUNDLES, CAUSES = 2000, 10
# A child inherits its parent's peak memory, so a small process starts the command and reports what that used.
MEASURES = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024, file=sys.stderr)
"""


def with_ranks(incident, ranks):
    """The real incident has two ranks. Further ones repeat rank1, which has a stack of 49 frames."""
    processes = incident["diagnosis"]["processes"]
    [model] = (process for process in processes if process["name"] == "rank1")
    processes += [{**model, "name": f"rank{number}"} for number in range(2, ranks)]
    return incident


def history(folder):
    for ranks in (2, 8, 64):
        for number in range(BUNDLES):
            incident = stored_incident(number, site=f"site_{number % CAUSES}", host=f"node-{number % 64}")
            write_bundle(folder / str(ranks), with_ranks(incident, ranks))
        command = [sys.executable, "-c", MEASURES, STALLSCOPE, "history", "--json", folder / str(ranks)]
        began = time.monotonic()
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        seconds, (cpu_seconds, megabytes) = time.monotonic() - began, map(float, done.stderr.split())
        assert [group["count"] for group in json.loads(done.stdout)["groups"]] == [BUNDLES // CAUSES] * CAUSES
        yield Row(
            f"`history` of {BUNDLES:,} bundles of {ranks} ranks",
            f"{seconds:.1f} s ({cpu_seconds:.1f} s of CPU), {megabytes:.0f} MB",
            "10 s, 200 MB",
            seconds < 10 and megabytes < 200,
        )
