"""From a hang in a container to a page, and on two nodes."""

import contextlib
import json
import os
import signal

import psutil
import pytest

from tests.support.monitoring import ALERTMANAGER, ROOT, Monitoring
from tests.support.namespaces import NEEDS_ROOT
from tests.support.processes import HTTP, Sidecar, free_port, has_evidence, ranks, until
from tests.vllm import containers, environments
from tests.vllm.environments import CURRENT
from tests.vllm.servers import TP, TP_ASYNC, Server

pytestmark = pytest.mark.release(CURRENT)


def dashboard_queries(deployment):
    for file in (ROOT / "dashboards" / "grafana").iterdir():
        shown = json.loads(file.read_text())["panels"]
        for panel in (each for top in shown for each in top.get("panels", [top])):
            for expr in (target["expr"].replace("$deployment", deployment) for target in panel["targets"]):
                yield panel["title"], expr.replace("$__rate_interval", "1m").replace("$instance", ".*")


@NEEDS_ROOT
@pytest.mark.needs("prometheus", found=ALERTMANAGER)
@pytest.mark.thorough
def test_in_the_compose_layout_a_hang_pages_once_and_a_restart_resolves_it(tmp_path):
    with contextlib.ExitStack() as stack:
        pids, sidecar = containers.start_sidecar(stack, tmp_path)
        monitoring, port = Monitoring(stack, tmp_path, sidecar.port), free_port()
        with containers.Container(pids, tmp_path, TP_ASYNC, port) as vllm:
            vllm.complete()
            sidecar.until(lambda: monitoring.query("rate(stallscope_steps_total[1m])"))
            assert sidecar.diagnose()["status"] == "healthy"
            assert {each.uids().real for each in psutil.Process(vllm.process.pid).children(recursive=True)} == {2000}
            vllm.order("skip_gather", 1, after=3)
            vllm.complete_in_background()

            [page] = sidecar.until(lambda: list(monitoring.pages), 60)
            [alert], [incident] = page["alerts"], sidecar.incidents()
            assert alert["annotations"]["summary"] == f"tiny-{port}: collective_mismatch (proved), culprit rank1"
            assert alert["annotations"]["incident_url"] == f"{sidecar.url}/?incident={incident['id']}"
            assert HTTP.get(alert["annotations"]["incident_url"]).status_code == 200
            assert {each["stack_source"] for each in ranks(sidecar.diagnosis_when(has_evidence))} == {"py-spy"}
            sidecar.until(lambda: monitoring.query("stallscope_outage_timestamp_seconds{fingerprint!=''}"))
            for title, expr in dashboard_queries(f"tiny-{port}"):
                # A week's subqueries take a step every two minutes, so they may not show this hang yet.
                assert monitoring.query(expr) or title.startswith("GPU") or "[7d:" in expr, title

        sidecar.status_becomes("crashed")
        with containers.Container(pids, tmp_path, TP_ASYNC, port):
            sidecar.until(lambda: len(monitoring.pages) > 1, 60)
            assert [page["status"] for page in monitoring.pages] == ["firing", "resolved"]
            sidecar.status_becomes("healthy")
            assert len(sidecar.incidents()) == 1


@pytest.mark.parametrize("ending", ["hang", "stop"])
@pytest.mark.thorough
def test_tp_over_two_nodes(tmp_path, ending):
    """Both share a host, but each has its own journals and sidecar."""
    ports, nodes = (
        [free_port(), free_port()],
        ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", free_port()],
    )
    settings = {"peers": ",".join(f"localhost:{port}" for port in ports), "deployment": "tiny", "on_hang": "terminate"}
    headless = ["vllm", "serve", environments.models() / "llama", *TP, *nodes, "--node-rank", "1", "--headless"]
    env = {**environments.variables(CURRENT), "FAULT_FOLDER": str(tmp_path)}
    with (
        Sidecar(tmp_path / "second", [*headless, "--max-num-seqs", "8"], env, port=ports[1], **settings) as second,
        Server(tmp_path, [*TP, *nodes], faults=True, port=ports[0], **settings) as first,
    ):
        first.complete(tokens=100)
        for node in (first, second):
            assert len(ranks(node.status_becomes("healthy"))) == 2
        if ending == "stop":
            first.complete_in_background(tokens=900)
            for node in (first, second):
                os.kill(node.process.pid, signal.SIGTERM)
            until(lambda: first.wait() is not None and second.wait() is not None)
            assert first.stored_incidents() == second.stored_incidents() == []
            return

        first.order("skip_gather", 1, after=3)
        first.complete_in_background()
        first.until(lambda: "terminating" in first.log + second.log)
        for node in (first, second):
            assert node.wait() != 0
            [incident] = node.stored_incidents()
            finding = incident["diagnosis"]["findings"][0]
            assert (finding["verdict"], finding["culprits"]) == ("collective_mismatch", ["rank1"])
            assert [each["stack_source"] for each in ranks(incident["diagnosis"])] == ["py-spy"] * 2
