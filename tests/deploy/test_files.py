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

ROOT = Path(__file__).parents[2]


def output(*command, **variables):
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **variables}, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.needs("docker-compose")
@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "nvml.yaml"], ["own", "overlay.yaml"]])
def test_compose(tmp_path, files):
    (tmp_path / "own").write_text("services: {vllm: {image: mine, volumes: ['./models:/models']}}")
    flags = [f"--file={tmp_path / name if name == 'own' else ROOT / 'docker' / name}" for name in files]
    config = output("docker-compose", *flags, "--profile=demo", "config", "--format=json", STALLSCOPE_HOME=str(ROOT))
    services = json.loads(config)["services"]

    sidecar, vllm = services["stallscope"], services["vllm"]
    assert (sidecar["cap_drop"], sidecar["cap_add"]) == (["ALL"], ["SYS_PTRACE"])
    assert sidecar["pid"] == vllm["pid"] == "service:stallscope-pids"
    assert Path(sidecar["build"]["context"], sidecar["build"]["dockerfile"]).is_file()
    mounts = {volume["target"]: volume["source"] for volume in vllm["volumes"]}
    assert mounts[vllm["environment"]["PYTHONPATH"]] == services["stallscope-probe"]["volumes"][0]["source"]
    assert mounts[vllm["environment"]["STALLSCOPE_DIR"]] == sidecar["volumes"][0]["source"]
    if "demo" in services:
        binds = [v["source"] for each in services.values() for v in each.get("volumes", ()) if v["type"] == "bind"]
        assert all(map(os.path.exists, binds))
        assert not {"vllm"} & services["demo"]["depends_on"].keys()


@pytest.mark.needs("kustomize")
@pytest.mark.parametrize("layout", ["one-pod", "several-nodes"])
def test_manifests(tmp_path, layout):
    (built := tmp_path / "built.yaml").write_text(output("kustomize", "build", ROOT / "docker" / "kubernetes" / layout))

    output(Path(sys.executable).with_name("kubernetes-validate"), "--strict", built)
    objects = list(yaml.safe_load_all(built.read_text()))
    [pod] = [each["spec"]["template"]["spec"] for each in objects if "template" in each["spec"]]
    [sidecar] = [each for each in pod["initContainers"] if each["name"] == "stallscope"]
    assert (pod["shareProcessNamespace"], sidecar["restartPolicy"], "readinessProbe" in sidecar) == (
        True,
        "Always",
        False,
    )
    assert sidecar["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["SYS_PTRACE"]}
    assert ("STALLSCOPE_PEERS" in str(sidecar["env"])) == (layout == "several-nodes")


@pytest.mark.needs("promtool")
def test_alert_rules():
    assert "SUCCESS" in output("promtool", "test", "rules", ROOT / "dashboards" / "alerts_test.yaml")


def test_every_alert_has_a_test_and_a_runbook_entry():
    [group] = yaml.safe_load((ROOT / "dashboards" / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]:
        file, _, anchor = rule["annotations"]["runbook_url"].partition("#")
        assert anchor in re.findall(r"^#+ (\w+)$", (ROOT / file).read_text().lower(), re.MULTILINE)
        assert rule["alert"] in (ROOT / "dashboards" / "alerts_test.yaml").read_text()


def test_the_dashboards_are_those_that_the_code_generates():
    pytest.importorskip("grafana_foundation_sdk")
    generated = runpy.run_path(str(ROOT / "dashboards" / "generate.py"))["files"]()

    assert {file.name: file.read_text() for file in (ROOT / "dashboards" / "grafana").iterdir()} == generated
