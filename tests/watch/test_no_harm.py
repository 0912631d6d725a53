import json
import os
import random
import sys
import time
from unittest import mock

import pytest

from stallscope.incidents.store import IncidentStore
from tests.support.processes import Job, until
from tests.support.sidecars import SteppedSidecar, with_wrong_dtype

REWRITE_FOR_EVER = """
import dataclasses, itertools, os, pathlib, sys
from stallscope.incidents.store import IncidentStore
store = IncidentStore(pathlib.Path(sys.argv[1]), max_incidents=10**6)
first = store.get(store.summaries()[0].id)
for number in itertools.count():
    for name in (first.id, f"{sys.argv[2]}-{number}"):
        store.put(dataclasses.replace(first, id=name))
        store.flush()
        os.write(1, name.encode() + b" ")  # in one piece: a kill can fall between the two writes of a print
"""


@pytest.mark.slow
def test_a_sidecar_killed_as_it_writes_loses_no_stored_incident(a_job, tmp_path, caplog):
    sidecar, chance, log = SteppedSidecar(with_wrong_dtype(a_job(tp=2))), random.Random(0), tmp_path / "log"
    sidecar.step()
    for attempt in range(6):
        with Job([sys.executable, "-c", REWRITE_FOR_EVER, sidecar.state, f"try{attempt}"], log) as writer:
            until(lambda: f"try{attempt}" in writer.log)  # noqa: B023
            time.sleep(chance.uniform(0, 0.02))

    assert {each.id for each in IncidentStore(sidecar.state).summaries()} >= set(log.read_text().split())
    assert "damaged" not in caplog.text


def test_a_pid_that_a_journal_claims_is_neither_traced_nor_signalled(a_job):
    job = with_wrong_dtype(a_job(tp=2))
    for rank in job.ranks:
        rank.waits().journal.add_fact("identity", pid=os.getpid(), remote_pid=os.getpid(), holder=os.getpid())
    sidecar = SteppedSidecar(job, on_hang="terminate")

    with (
        mock.patch("subprocess.run") as traced,
        mock.patch("os.pidfd_open") as signalled,
        mock.patch("os.kill", signalled),
        mock.patch("stallscope.rules.causes._PROOF_HANG_SECONDS", 0),
    ):
        until(lambda: sidecar.step() and sidecar.terminator.results)

    assert (traced.called, signalled.called) == (False, False)
    assert str(os.getpid()) not in json.dumps([each["pid"] for each in sidecar.step()["processes"]])
