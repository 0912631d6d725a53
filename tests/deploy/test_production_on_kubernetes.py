"""Follows the Kubernetes section of "Production set-up" on a real API server, where no pod runs."""

import contextlib
import json
import os
import re

import pytest
import yaml

from tests.deploy.api_server import ApiServer
from tests.support.manual import Terminal, blocks, commands
from tests.support.processes import ROOT, until

pytestmark = [pytest.mark.thorough, *(pytest.mark.needs(program) for program in ("kube-apiserver", "helm", "kubectl"))]

PAGE, SECTION = "docs/production.md", "On Kubernetes"


def test_new_pods_get_stallscope_with_the_settings_of_each_step(tmp_path):
    install, add_credentials, label, _doctor, print_token, _forward = commands(PAGE, SECTION)
    values = yaml.safe_load(blocks(PAGE, SECTION, "yaml")[0])
    later = re.findall(r"(?m)^\| \d \| `(.*?)` \|", (ROOT / PAGE).read_text())
    (tmp_path / "docker").symlink_to(ROOT / "docker")

    with contextlib.ExitStack() as stack:
        cluster = ApiServer(stack, tmp_path)
        env = os.environ | {"KUBECONFIG": str(tmp_path / "kubeconfig"), "KUBECACHEDIR": str(tmp_path / "cache")}
        terminal = stack.enter_context(Terminal(tmp_path / "terminal", env, tmp_path))
        terminal.run("kubectl create namespace llm")
        terminal.run("kubectl -n llm create deployment vllm --image=vllm/vllm-openai")
        terminal.run("kubectl -n llm create secret generic bucket-credentials --from-literal=AWS_ACCESS_KEY_ID=made-up")

        def variables_of_a_new_pod():
            workload = cluster.run("kubectl", "-n", "llm", "get", "deployment/vllm", "-o", "json")
            template = json.loads(workload)["spec"]["template"]
            template["metadata"]["name"] = "new"
            [container] = cluster.create({"apiVersion": "v1", "kind": "Pod", **template}, "llm")["spec"]["containers"]
            return {found["name"].replace("_DEFAULT_", "_"): found.get("value") for found in container["env"]}

        def step():
            variables = variables_of_a_new_pod()
            return {name: variables[name] for name in variables if name.endswith(("PROBE", "ON_HANG", "CANARY_URL"))}

        (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
        for command in (install, add_credentials, label):
            terminal.run(command)
        until(lambda: step() == {"STALLSCOPE_PROBE": "observe"})
        assert variables_of_a_new_pod().keys() >= {"AWS_ACCESS_KEY_ID", "STALLSCOPE_BUNDLE_URL", "STALLSCOPE_TOKEN"}
        assert re.fullmatch(r"\w{32}", token := terminal.run(print_token).output)

        for settings in map(yaml.safe_load, later):
            (tmp_path / "values.yaml").write_text(yaml.safe_dump(values | {"env": settings}))
            terminal.run(install)
            until(lambda settings=settings: step() == settings)
        assert (step()["STALLSCOPE_ON_HANG"], terminal.run(print_token).output) == ("rescue", token)
