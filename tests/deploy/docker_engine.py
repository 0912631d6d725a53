"""`docker compose` on a real Docker engine, which the script with-engine keeps in namespaces of its own."""

import contextlib
import ctypes
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests.support.namespaces import NEEDS_ROOT
from tests.support.processes import ROOT, Job, until
from tests.vllm import environments

NEEDS_AN_ENGINE = [pytest.mark.thorough, NEEDS_ROOT, pytest.mark.needs("micromamba"), pytest.mark.needs("apt-get")]

_FOLDER = environments.CACHE / "docker"
_PAGER = """
import http.server
class Pager(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers["Content-Length"])).decode().strip(), flush=True)
        self.send_response_only(200)
        self.end_headers()
http.server.HTTPServer(("", 80), Pager).serve_forever()
"""


class Engine:
    def __init__(self, stack, folder):
        script = f"env -0 >{folder}/draft && mv {folder}/draft {folder}/variables && exec cat"
        command = [Path(__file__).with_name("with-engine"), _FOLDER, "sh", "-c", script]
        job = stack.enter_context(Job(command, folder / "engine.log", stdin=subprocess.PIPE))
        stack.callback(job.process.communicate, timeout=120)  # which ends `cat`, and so the engine
        until(lambda: (folder / "variables").exists() or job.process.poll() is not None, 1200, lambda: job.log)
        assert job.process.poll() is None, job.log[-4000:]
        self.variables = dict(entry.split("=", 1) for entry in (folder / "variables").read_text().split("\0")[:-1])
        children = psutil.Process(job.process.pid).children(True)  # some may exit before they are asked for a name
        [daemon] = [p for p in psutil.process_iter(["name"]) if p.info["name"] == "dockerd" and p in children]

        def join_network():
            with open(f"/proc/{daemon.pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

        self._inside = stack.enter_context(ThreadPoolExecutor(2, initializer=join_network))
        stack.callback(self.run, "docker", "image", "prune", "--force", "--filter=until=2h")

    def run(self, *command, cwd=None, check=True, **variables):
        env = self.variables | variables
        done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, check=False)
        assert not (check and done.returncode), (done.stdout + done.stderr)[-4000:]
        return done.stdout

    def inside(self, function, *arguments, **options):
        """Calls a function in the engine's network namespace, where the published ports are."""
        return self._inside.submit(function, *arguments, **options).result()

    def request(self, method, url, timeout=10, **options):
        """To a published port. None if nothing answers in time."""
        with contextlib.suppress(httpx.TransportError):
            return self.inside(httpx.request, method, url, trust_env=False, timeout=timeout, **options)

    def query(self, expr):
        answer = self.request("GET", "http://localhost:9090/api/v1/query", params={"query": expr})
        return answer.json()["data"]["result"] if answer and answer.is_success else None


class Project:
    """A Compose project, which is taken down with its volumes at the end."""

    def __init__(self, stack, engine, folder, *files, **variables):
        self._engine, self._folder, self.variables = engine, folder, variables
        self.command = ["docker", "compose", *(f"--file={file}" for file in files)]
        stack.callback(self.run, "--profile=demo", "down", "--volumes", "--remove-orphans", "--timeout=0")
        stack.callback(lambda: (folder / "compose.log").write_text(self.run("--profile=demo", "logs", "--timestamps")))
        self.run("--profile=demo", "down", "--volumes", "--remove-orphans", "--timeout=0")

    def run(self, *arguments, **options):
        return self._engine.run(*self.command, *arguments, cwd=self._folder, **(self.variables | options))

    def start(self, *arguments):
        """In the foreground, as in a terminal."""
        command = ["env", "--default-signal=INT", *self.command, *arguments]
        return Job(command, self._folder / "up.log", self._engine.variables | self.variables)

    def pages(self):
        """What the pager has been sent."""
        lines = self.run("logs", "--no-log-prefix", "pager").splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]


def with_a_pager(folder):
    """The services with which compose.yaml's Alertmanager sends its pages to a container that prints them."""
    routes = yaml.safe_load((ROOT / "docker/alertmanager/alertmanager.yaml").read_text())
    [pager] = [receiver for receiver in routes["receivers"] if receiver["name"] == "pager"]
    pager["webhook_configs"] = [{"url": "http://pager/"}]
    (folder / "alertmanager.yaml").write_text(yaml.safe_dump(routes))
    return {
        "pager": {"image": "python:3.12-slim", "command": ["python", "-c", _PAGER], "stop_signal": "SIGKILL"},
        "alertmanager": {"volumes": [f"{folder}/alertmanager.yaml:/etc/alertmanager/alertmanager.yml:ro"]},
    }


def link_in(log):
    """The address and the token of the last link that a sidecar has printed."""
    return (re.findall(r"(http\S+)/#token=(\w+)", log) or [None])[-1]
