import json
import os
import subprocess
import time

from tests.benchmarks.rows import Row
from tests.support.incidents import stored_incident, write_bundle
from tests.support.processes import STALLSCOPE

BUNDLES, CAUSES = 2000, 10


def with_ranks(incident, ranks):
    """The real incident has two ranks. Further ones repeat rank0."""
    processes = incident["diagnosis"]["processes"]
    processes += [{**processes[0], "name": f"rank{number}"} for number in range(2, ranks)]
    return incident


def history(folder):
    for ranks in (2, 8):
        for number in range(BUNDLES):
            incident = stored_incident(number, site=f"site_{number % CAUSES}", host=f"node-{number % 64}")
            write_bundle(folder / str(ranks), with_ranks(incident, ranks))
        began = time.monotonic()
        with subprocess.Popen(
            [STALLSCOPE, "history", "--json", folder / str(ranks)], stdout=subprocess.PIPE
        ) as command:
            groups = json.load(command.stdout)["groups"]
            usage = os.wait4(command.pid, 0)[2]
        seconds, megabytes = time.monotonic() - began, usage.ru_maxrss / 1024
        assert [group["count"] for group in groups] == [BUNDLES // CAUSES] * CAUSES
        yield Row(
            f"`history` of {BUNDLES:,} bundles of {ranks} ranks",
            f"{seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {megabytes:.0f} MB",
            "10 s, 200 MB",
            seconds < 10 and megabytes < 200,
        )
