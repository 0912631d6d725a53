"""The dashboard's GPU panels, on a real Prometheus and a real sidecar, with simulated ranks and the stand-in NVML."""

import contextlib
import json
import os
from unittest import mock

import pytest

from stallscope_probe.journal import layout
from tests.gpu import libraries
from tests.support.monitoring import ALERTMANAGER, Monitoring
from tests.support.processes import ROOT, Sidecar

pytestmark = [pytest.mark.slow, pytest.mark.needs("prometheus", found=ALERTMANAGER)]


def gpu_queries():
    for file in (ROOT / "dashboards" / "grafana").iterdir():
        panels = (panel for row in json.loads(file.read_text())["panels"] for panel in row.get("panels", [row]))
        for panel in (panel for panel in panels if panel["title"].startswith("GPU ")):
            for target in panel["targets"]:
                yield target["expr"].replace("$deployment", "tiny").replace("$instance", ".*")


def test_every_gpu_panel_has_data(tmp_path, a_job):
    with mock.patch("stallscope_probe.journal.folder._is_locked"):  # to one process, its own journals look dead
        job = a_job(tp=2).warm()
    for number, rank in enumerate(job.ranks):
        rank.journal.add_fact("identity", gpu=f"GPU-stand-in-{number}")
        rank.words[layout.MARKS_ISSUED] = rank.words[layout.MARKS_FINISHED] = 1
    queries = list(gpu_queries())

    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(Sidecar(tmp_path, env={**os.environ, **libraries.build(tmp_path)}))
        monitoring = Monitoring(stack, tmp_path, sidecar.port)
        sidecar.until(lambda: monitoring.query("stallscope_gpu_xid_errors_total"), 60)

        assert len(queries) >= 6
        assert [query for query in queries if not monitoring.query(query)] == []
