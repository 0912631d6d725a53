"""Compose files, manifests, alert rules and dashboards, each through its own checker."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from stallscope.settings import Settings
from tests.gpu import libraries
from tests.support.processes import ROOT, STALLSCOPE, free_port, output
from tests.support.receivers import Receiver

OWN = {"image": "mine", "user": "2000", "env_file": ["own.env"], "volumes": ["./models:/models"]}
OWN["environment"] = {"PYTHONPATH": "/app", "STALLSCOPE_DEPLOYMENT": "own"}


def compose_services(folder, files, **variables):
    (folder / "own").write_text(json.dumps({"services": {"vllm": OWN}}))
    (folder / "own.env").write_text("STALLSCOPE_PATCHES=off")
    flags = [f"--file={folder / name if name == 'own' else ROOT / 'docker' / name}" for name in files]
    variables["STALLSCOPE_HOME"] = str(ROOT)
    config = output("docker-compose", *flags, "--profile=demo", "config", "--format=json", **variables)
    return json.loads(config)["services"]


@pytest.mark.needs("docker-compose")
@pytest.mark.parametrize(
    "files",
    [["compose.yaml"], ["compose.yaml", "nvml.yaml"], ["compose.yaml", "privileges.yaml"], ["own", "overlay.yaml"]],
)
def test_compose(tmp_path, files):
    services = compose_services(tmp_path, files)

    sidecar, vllm = services["stallscope"], services["vllm"]
    assert (sidecar["cap_drop"], sidecar["read_only"]) == (["ALL"], True)
    assert ("cap_add" in sidecar, "pid" in sidecar, vllm.get("pid") == "host") == ("privileges.yaml" in files,) * 3
    assert [dependency["required"] for dependency in vllm["depends_on"].values()] == [False]
    assert Path(sidecar["build"]["context"], sidecar["build"]["dockerfile"]).is_file()
    mounts = {volume["target"]: volume["source"] for volume in vllm["volumes"]}
    library = Path(Path(mounts["/etc/ld.so.preload"]).read_text().strip())
    assert mounts[str(library.parent)] == services["stallscope-probe"]["volumes"][0]["source"]
    assert mounts[vllm["environment"]["STALLSCOPE_DIR"]] == sidecar["volumes"][0]["source"]
    if "demo" in services:
        volumes = [volume for service in services.values() for volume in service.get("volumes", ())]
        assert all(os.path.exists(volume["source"]) for volume in volumes if volume["type"] == "bind")
        assert not {"vllm"} & services["demo"]["depends_on"].keys()


@pytest.mark.needs("docker-compose")
def test_the_overlay_keeps_the_services_own_variables(tmp_path):
    vllm = compose_services(tmp_path, ["own", "overlay.yaml"], STALLSCOPE_DEPLOYMENT="from the shell")["vllm"]

    assert vllm["environment"] == {
        **OWN["environment"],
        "STALLSCOPE_PATCHES": "off",
        "STALLSCOPE_DIR": "/run/stallscope",
    }


@pytest.mark.needs("docker-compose")
@pytest.mark.parametrize("files", [["compose.yaml"], ["own", "overlay.yaml"]])
def test_compose_passes_on_every_documented_setting(tmp_path, files):
    table = (ROOT / "docs/reference.md").read_text().partition("## Settings")[2].partition("\n## ")[0]
    rows = [line.split("|") for line in table.splitlines() if line.startswith("| `")]
    readers = {f"STALLSCOPE_{name.upper()}": "sidecar" for name in Settings.model_fields}
    readers |= {name: row[2].strip() for row in rows for name in re.findall(r"`(\w+)`", row[1])}
    # The Compose files themselves decide where things are, and what starts the sidecar.
    fixed = {f"STALLSCOPE_{name}" for name in ("DIR", "STATE_DIR", "HOST", "PORT", "AUTOSTART")}
    given = dict.fromkeys(readers.keys() - fixed - OWN["environment"].keys(), "given")

    services = compose_services(tmp_path, files, **given, STALLSCOPE_PORT="9999")

    for service, reader in (("vllm", "probe"), ("stallscope", "sidecar")):
        passed = {name for name, value in services[service]["environment"].items() if value == "given"}
        assert passed == {name for name in given if readers[name] in (reader, "both")}
    assert services["stallscope"]["ports"][0]["published"] == "9999"


@pytest.mark.needs("cc")
def test_the_preloaded_library_adds_to_pythons_variables_and_takes_nothing_away(tmp_path):
    library = tmp_path / "preload.so"
    output("cc", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", ROOT / "docker/preload.c", "-o", library)
    python = [sys.executable, "-S", "-c", "import os; os.execvp('env', ['env'])"]

    def seen_by(command, **variables):
        lines = output("env", "-i", f"LD_PRELOAD={library}", *map("=".join, variables.items()), *command).splitlines()
        return dict(line.split("=", 1) for line in lines if line.startswith(("PYTHON", "VLLM", "STALLSCOPE")))

    probe = "/opt/stallscope-probe"
    own = {"PYTHONPATH": f"/app::{probe}2", "VLLM_PLUGINS": "mine", "STALLSCOPE_HOST": "::"}
    defaults = {"STALLSCOPE_DEFAULT_HOST": "0.0.0.0", "STALLSCOPE_DEFAULT_TOKEN": "a=b"}
    extended = {"PYTHONPATH": f"{own['PYTHONPATH']}:{probe}", "VLLM_PLUGINS": "mine,stallscope"}
    assert seen_by(python, **own, **defaults) == own | extended | {"STALLSCOPE_TOKEN": "a=b"}
    assert seen_by(python, **extended) == extended
    assert seen_by(python) == seen_by(python, PYTHONPATH="") == {"PYTHONPATH": probe}
    assert seen_by(["env"], **own, **defaults) == own | defaults
    # An image may have any glibc.
    assert set(re.findall(rb"GLIBC_([\d.]+)", library.read_bytes())) <= {b"2.2.5", b"2.4", b"2.8", b"2.3.4", b"2.17"}


@pytest.mark.thorough
@pytest.mark.needs("cc")
def test_the_bundled_sidecar_finds_nvml_on_the_library_path(tmp_path):
    """GKE mounts the driver without telling ld.so.cache."""
    (tmp_path / "driver").mkdir()
    variables = libraries.build(tmp_path / "driver")
    output(STALLSCOPE, "install-probe", "--with-sidecar", tmp_path)
    bundle = tmp_path / "stallscope-sidecar"
    (bundle / "packages/stallscope/__main__.py").write_text("import pynvml; pynvml.nvmlInit(); print('found')")

    assert output(bundle / "stallscope", **variables) == "found\n"
    shutil.rmtree(bundle)


@pytest.mark.parametrize("example", ["one-pod", "several-nodes"])
@pytest.mark.parametrize(
    ("vllm", "sidecar", "is_ready"),
    [(200, 200, True), (200, None, True), (200, 503, False), (None, 200, False), (503, None, False)],
)
def test_the_readiness_check_of_an_example(example, vllm, sidecar, is_ready):
    workload = next(yaml.safe_load_all((ROOT / "docker/kubernetes" / example / "vllm.yaml").read_text()))
    _, flags, program = workload["spec"]["template"]["spec"]["containers"][0]["readinessProbe"]["exec"]["command"]
    with Receiver(lambda path: ({"/health": vllm, "/ready": sidecar}[path], {})) as server:
        for port, status in (("8000", vllm), ("9828", sidecar)):
            program = program.replace(port, server.url.rpartition(":")[2] if status else str(free_port()))

        done = subprocess.run([sys.executable, flags, program], env={"NODE": "0"}, capture_output=True, check=False)

    assert (done.returncode == 0, done.stderr) == (is_ready, b"")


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
    [folded] = [panel for panel in boards["deployment"]["panels"] if panel.get("collapsed")]

    for panel in (each for each in (*shown, *folded["panels"]) if each["type"] == "timeseries"):
        assert panel["options"]["legend"]["showLegend"], panel["title"]
        assert all("{{instance}}" in each["legendFormat"] for each in panel["targets"]), panel["title"]
    assert {"GPU" in panel["title"] for panel in folded["panels"]} == {True}
    assert [panel["title"] for panel in shown if "GPU" in panel["title"]] == [folded["title"]]
    assert f"/d/{boards['deployment']['uid']}?" in json.dumps(boards["fleet"])
    assert "/?incident=" in json.dumps(boards["deployment"])


@pytest.mark.needs("promtool")
def test_the_fleet_dashboard_groups_the_causes_of_a_week(tmp_path):
    def hang(node, run, fingerprint, hour, version, is_culprit=True):
        """It is scraped only once."""
        target = f'instance="{run}.{node}:9828",pod="{run}",node="{node}",deployment="m"'
        cause = f'{target},run="{run}",verdict="deadlock",fingerprint="{fingerprint}"'
        values = {
            f"incident_info{{{cause}}}": 1,
            f"outage_timestamp_seconds{{{cause}}}": hour * 3600,
            f'deployment_info{{{target},vllm_version="{version}"}}': 1,
            f"local_culprits{{{target}}}": int(is_culprit),
            f'culprit{{{target},process="rank1"}}': 1,
            f'gpu_utilization_ratio{{{target},process="rank{int(is_culprit)}",uuid="GPU-{node}"}}': 0,
        }
        return [{"series": f"stallscope_{name}", "values": f"_x{hour} {value} stale"} for name, value in values.items()]

    series = [*hang("n1", "r", "aa", 1, "0.35"), *hang("n2", "r", "aa", 1, "0.35", is_culprit=False)]
    series += [*hang("n1", "s", "aa", 100, "0.36"), *hang("n2", "t", "bb", 120, "0.36")]
    cause = 'verdict="deadlock"'
    expected = [
        {("aa", cause): 2, ("bb", cause): 1},
        {("aa", cause): 3600e3, ("bb", cause): 120 * 3600e3},
        {("aa", cause): 100 * 3600e3, ("bb", cause): 120 * 3600e3},
        {("aa", 'vllm_version="0.35"'): 1, ("aa", 'vllm_version="0.36"'): 1, ("bb", 'vllm_version="0.36"'): 1},
        {("aa", 'node="n1"'): 2, ("bb", 'node="n2"'): 1},
        {("aa", 'uuid="GPU-n1"'): 2, ("bb", 'uuid="GPU-n2"'): 1},
    ]
    shown = json.loads((ROOT / "dashboards/grafana/fleet.json").read_text())["panels"]
    queries = [target["expr"] for top in shown for panel in top.get("panels", [top]) for target in panel["targets"]]
    tests = []
    for expr, rows in zip((expr for expr in queries if "[7d" in expr), expected, strict=True):
        samples = [{"labels": f'{{fingerprint="{key[0]}",{key[1]}}}', "value": value} for key, value in rows.items()]
        tests.append({"expr": expr, "eval_time": "160h", "exp_samples": samples})
    file = {
        "evaluation_interval": "1h",
        "tests": [{"interval": "1h", "input_series": series, "promql_expr_test": tests}],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump(file))

    assert "SUCCESS" in output("promtool", "test", "rules", tmp_path / "test.yaml")


def test_the_dashboards_are_those_that_the_code_generates():
    pytest.importorskip("grafana_foundation_sdk")
    generated = runpy.run_path(str(ROOT / "dashboards" / "generate.py"))["files"]()

    assert {file.name: file.read_text() for file in (ROOT / "dashboards" / "grafana").iterdir()} == generated
