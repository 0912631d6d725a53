"""`docker compose up demo` on a real Docker engine."""

import contextlib
import signal
import time

from tests.deploy.docker_engine import NEEDS_AN_ENGINE, Engine, Project, link_in
from tests.support.processes import ROOT, until

pytestmark = NEEDS_AN_ENGINE


def test_the_demo_prints_its_link_pages_only_for_its_hang_and_leaves_nothing_behind(tmp_path):
    with contextlib.ExitStack() as stack:
        engine = Engine(stack, tmp_path)
        project = Project(stack, engine, tmp_path, ROOT / "docker/compose.yaml")
        project.run("build", "demo", "stallscope")

        with project.start("up", "demo") as terminal:
            address, token = until(lambda: link_in(terminal.log), 120, lambda: terminal.log)
            until(lambda: engine.query("stallscope_ready == 1"), 120, lambda: terminal.log)
            diagnosis = engine.request("GET", f"{address}/diagnose", headers={"Authorization": f"Bearer {token}"})
            assert diagnosis.json()["status"] == "healthy"
            terminal.stop(signal.SIGINT)
        until(lambda: engine.query("up == 0"))
        time.sleep(7)  # two evaluations of the rules
        assert engine.query("count_over_time(ALERTS{severity='critical'}[10m])") == []

        project.run("up", "--detach", "demo")
        until(lambda: engine.query("ALERTS{alertname='StallscopeSkew'}"), 180)
        project.run("down")
        assert engine.run("docker", "ps", "--quiet") == ""

        time.sleep(15)  # Prometheus's lookback
        project.run("up", "--detach", "stallscope", "prometheus", "alertmanager")
        until(lambda: engine.query("up == 1"), 60)
        time.sleep(7)
        assert engine.query("ALERTS{severity='critical'}") == []

        project.run("down")
        project.run("up", "--detach", "demo")
        until(lambda: engine.query("stallscope_ready == 1"), 120)
