"""Compose files, manifests, alert rules and dashboards, each through its own checker."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.processes import ROOT, output


@pytest.mark.needs("docker-compose")
@pytest.mark.parametrize(
    "files",
    [["compose.yaml"], ["compose.yaml", "nvml.yaml"], ["compose.yaml", "privileges.yaml"], ["own", "overlay.yaml"]],
)
def test_compose(tmp_path, files):
    (tmp_path / "own").write_text("services: {vllm: {image: mine, volumes: ['./models:/models']}}")
    flags = [f"--file={tmp_path / name if name == 'own' else ROOT / 'docker' / name}" for name in files]
    config = output("docker-compose", *flags, "--profile=demo", "config", "--format=json", STALLSCOPE_HOME=str(ROOT))
    services = json.loads(config)["services"]

    sidecar, vllm = services["stallscope"], services["vllm"]
    assert (sidecar["cap_drop"], sidecar["read_only"]) == (["ALL"], True)
    assert ("cap_add" in sidecar, "pid" in sidecar) == ("privileges.yaml" in files,) * 2
    assert ("pid" in vllm, [each["required"] for each in vllm["depends_on"].values()]) == (False, [False])
    assert Path(sidecar["build"]["context"], sidecar["build"]["dockerfile"]).is_file()
    mounts = {volume["target"]: volume["source"] for volume in vllm["volumes"]}
    assert mounts[vllm["environment"]["PYTHONPATH"]] == services["stallscope-probe"]["volumes"][0]["source"]
    assert mounts[vllm["environment"]["STALLSCOPE_DIR"]] == sidecar["volumes"][0]["source"]
    if "demo" in services:
        binds = [v["source"] for each in services.values() for v in each.get("volumes", ()) if v["type"] == "bind"]
        assert all(map(os.path.exists, binds))
        assert not {"vllm"} & services["demo"]["depends_on"].keys()


@pytest.mark.needs("systemd-analyze")
def test_the_systemd_unit(tmp_path):
    unit = (ROOT / "docker/systemd/stallscope.service").read_text()
    (tmp_path / "stallscope.service").write_text(unit.replace("/opt/stallscope/", f"{sys.prefix}/"))

    done = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "stallscope.service"], capture_output=True, check=False
    )

    assert (done.returncode, b"stallscope.service" in done.stderr) == (0, False), done.stderr


@pytest.mark.needs("promtool")
def test_alert_rules():
    assert "SUCCESS" in output("promtool", "test", "rules", ROOT / "dashboards" / "alerts_test.yaml")


def test_every_alert_has_a_test_and_a_runbook_entry():
    [group] = yaml.safe_load((ROOT / "dashboards" / "alerts.yaml").read_text())["groups"]
    for rule in (each for each in group["rules"] if "alert" in each):
        link = r'{{ or \$externalLabels.stallscope_runbook "(.+)" }}#(.+)'
        file, anchor = re.fullmatch(link, rule["annotations"]["runbook_url"]).groups()
        assert anchor in re.findall(r"^#+ (\w+)$", (ROOT / file).read_text().lower(), re.MULTILINE)
        assert rule["alert"] in (ROOT / "dashboards" / "alerts_test.yaml").read_text()


def test_every_graph_has_a_legend_that_tells_instances_apart_and_what_needs_a_gpu_is_folded():
    boards = {file.stem: json.loads(file.read_text()) for file in (ROOT / "dashboards" / "grafana").iterdir()}
    shown = [panel for board in boards.values() for panel in board["panels"]]
    [folded] = [panel for panel in shown if panel.get("collapsed")]

    for panel in (each for each in (*shown, *folded["panels"]) if each["type"] == "timeseries"):
        assert panel["options"]["legend"]["showLegend"], panel["title"]
        assert all("{{instance}}" in each["legendFormat"] for each in panel["targets"]), panel["title"]
    assert {"GPU" in panel["title"] for panel in folded["panels"]} == {True}
    assert [panel["title"] for panel in shown if "GPU" in panel["title"]] == [folded["title"]]
    assert f"/d/{boards['deployment']['uid']}?" in json.dumps(boards["fleet"])
    assert "/?incident=" in json.dumps(boards["deployment"])


def test_the_dashboards_are_those_that_the_code_generates():
    pytest.importorskip("grafana_foundation_sdk")
    generated = runpy.run_path(str(ROOT / "dashboards" / "generate.py"))["files"]()

    assert {file.name: file.read_text() for file in (ROOT / "dashboards" / "grafana").iterdir()} == generated
