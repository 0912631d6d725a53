"""The miniature engine on a real Docker engine: as Compose's demo, and in the containers of a pod."""

import contextlib
import signal
import time

import pytest
import yaml

from tests.deploy.docker_engine import NEEDS_AN_ENGINE, Engine, Project, link_in
from tests.support.manual import Terminal, commands
from tests.support.processes import ROOT, output, until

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
            terminal.stop_group(signal.SIGINT)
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


@pytest.mark.needs("kubectl")
def test_the_containers_of_a_pod_load_the_probe_and_start_a_sidecar(tmp_path):
    """There is no kubelet here, so this gives Docker what a kubelet would make of the manifest."""
    *_, workload = yaml.safe_load_all(output("kubectl", "kustomize", ROOT / "docker/kubernetes/one-pod"))
    spec = workload["spec"]["template"]["spec"]
    [init], [vllm] = spec["initContainers"], spec["containers"]
    for volume in spec["volumes"]:
        (tmp_path / volume["name"]).mkdir()
        (tmp_path / volume["name"]).chmod(0o777)

    in_memory = {volume["name"] for volume in spec["volumes"] if volume["emptyDir"].get("medium") == "Memory"}

    def flags(container):
        yield from ("docker", "run", "--rm", "--user=1000670000:0", "--cap-drop=ALL", "--entrypoint=")
        for mount in container["volumeMounts"]:
            if mount["name"] in in_memory:
                yield f"--tmpfs={mount['mountPath']}:mode=1777"
            else:
                yield f"--volume={tmp_path / mount['name'] / mount.get('subPath', '')}:{mount['mountPath']}"
        yield from (f"--env={found['name']}={found.get('value', 'given')}" for found in container.get("env", ()))

    with contextlib.ExitStack() as stack:
        engine = Engine(stack, tmp_path)
        for target in ("sidecar", "demo"):
            engine.run(
                "docker", "build", "--file=docker/Dockerfile", f"--target={target}", f"--tag={target}", ".", cwd=ROOT
            )

        # If the init container writes nothing, the subPath becomes an empty folder.
        assert engine.run(*flags(vllm), "demo", "python", "-c", "print('runs')") == "runs\n"
        (tmp_path / "stallscope-probe/ld.so.preload").rmdir()

        engine.run(*flags(init), "--read-only", "sidecar", *init["command"])
        ranks = (
            "for n in 0 1; do sleep 600 | python -m stallscope.demo.rank skipped-all-reduce $n /tmp/store & done; wait"
        )
        own = ["--env=GLOO_SOCKET_IFNAME=lo", "--env=PYTHONPATH=/app", "--env=STALLSCOPE_TOKEN=own"]
        name = engine.run(
            *flags(vllm), *own, "--detach", "--publish=127.0.0.1:9828:9828", "demo", "sh", "-c", ranks
        ).strip()
        stack.callback(engine.run, "docker", "kill", name)

        def diagnosis():
            answer = engine.request("GET", "http://localhost:9828/diagnose", headers={"Authorization": "Bearer own"})
            return answer and answer.json().get("status") == "hung" and answer.json()

        assert {process["node"] for process in until(diagnosis, 180)["processes"]} == {"given"}
        assert "/opt/stallscope-probe/stallscope-sidecar/python" in engine.run("docker", "top", name)
        path = engine.run("docker", "exec", name, "python", "-c", "import os; print(os.environ['PYTHONPATH'])")
        assert path == "/app:/opt/stallscope-probe\n"

        as_docker = {"kubectl exec POD --": f"docker exec {name}"}
        terminal = stack.enter_context(Terminal(tmp_path / "terminal", engine.variables, tmp_path, as_docker))
        alias, read_log = (line for line in commands("docs/runbook.md") if line.endswith("# a pod"))
        terminal.run(alias)
        assert "Culprits: rank1" in terminal.run("stallscope diagnose", expects=1).output
        assert "collective_mismatch" in terminal.run("stallscope history").output
        assert "/run/stallscope" in terminal.run("stallscope doctor").output
        assert "/run/stallscope" in terminal.run(read_log).output
