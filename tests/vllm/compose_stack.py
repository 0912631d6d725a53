"""Real vLLM as a Compose service, on a real Docker engine."""

import json
import os
import time
from unittest import mock

from tests.deploy.docker_engine import Engine, Project, link_in
from tests.support.processes import until
from tests.vllm import environments
from tests.vllm.environments import CURRENT, HERE
from tests.vllm.servers import TP_ASYNC, Client


class Stack:
    """vLLM's service mounts the tests' vLLM. Its own PYTHONPATH has the plugins without which it cannot start."""

    def __init__(self, stack, folder):
        self.engine, self.faults, self._folder, self._stack = Engine(stack, folder), Client(), folder, stack
        self.faults.folder = folder / "faults"
        self.faults.folder.mkdir()
        self.faults.folder.chmod(0o777)
        venv = environments.folder(CURRENT)
        with mock.patch.dict(os.environ, {"PATH": ""}, clear=True):  # none of this machine's variables
            variables = environments.variables(CURRENT)
        variables |= {"PATH": f"{venv}/bin:/usr/bin:/bin", "PYTHONPATH": f"{HERE}/plugins"}
        variables |= {"FAULT_FOLDER": "/faults", "VLLM_CACHE_ROOT": "/tmp/cache"}
        shared = (venv, (venv / "bin/python").resolve().parents[1], environments.models(), HERE / "plugins")
        self.vllm = {
            "command": [f"{environments.models()}/llama", "--served-model-name=tiny", "--max-num-seqs=8", *TP_ASYNC],
            "environment": variables,
            "volumes": [*(f"{path}:{path}:ro" for path in shared), f"{self.faults.folder}:/faults"],
        }

    def write(self, services):
        """A Compose file. This machine has no GPU to reserve."""
        text = json.dumps({"services": services}).replace('"deploy": null', '"deploy": !reset {}')
        (file := self._folder / "own.yaml").write_text(text)
        return file

    def up(self, *files, **variables):
        self.project = Project(self._stack, self.engine, self._folder, *files, **variables)
        self.project.run("up", "--detach", "--build")
        self.address, self.token = self.until(lambda: link_in(self.project.run("logs", "stallscope")))

    def until(self, condition, seconds=60):
        def paced():
            return condition() or time.sleep(0.5)

        return until(paced, seconds, lambda: self.project.run("logs", "--tail=40", "vllm", "stallscope"))

    def get(self, route):
        answer = self.engine.request(
            "GET", f"http://localhost:9828{route}", headers={"Authorization": f"Bearer {self.token}"}
        )
        return answer and (answer.text if route == "/metrics" else answer.json())

    def diagnosis_when(self, condition, seconds=60):
        return self.until(lambda: (found := self.get("/diagnose")) and condition(found) and found, seconds)

    def completes(self, seconds=10):
        body = {"model": "tiny", "prompt": "w5 w6 w7", "max_tokens": 20, "ignore_eos": True}
        answer = self.engine.request("POST", "http://localhost:8000/v1/completions", seconds, json=body)
        return answer and answer.is_success

    def hang(self):
        self.faults.order("skip_gather", 1, after=3)
        assert not self.completes(2)
        self.faults.struck()
