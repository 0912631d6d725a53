"""Follows "Production set-up" on real vLLM and a real Docker engine, with its commands and files as they stand."""

import contextlib
import json
import shutil

import pytest

from tests.deploy.docker_engine import NEEDS_AN_ENGINE, Project, with_a_pager
from tests.support.manual import Terminal, blocks, commands, filled_in
from tests.support.processes import ROOT, Job
from tests.vllm.compose_stack import Stack
from tests.vllm.environments import CURRENT
from tests.vllm.servers import START_SECONDS

pytestmark = [pytest.mark.release(CURRENT), *NEEDS_AN_ENGINE]

PRODUCTION, RUNBOOK = "docs/production.md", "docs/runbook.md"


class Production(Stack):
    """A copy of the checkout with the page's three files. One more file puts the tests' vLLM in place of the GPUs'."""

    def __init__(self, stack, folder):
        super().__init__(stack, folder)
        self.docker, self.bundles, self.token = folder / "checkout/docker", folder / "bundles", "0123abcd"
        shutil.copytree(ROOT, self.docker.parent, ignore=shutil.ignore_patterns(".*", "tests", "__pycache__"))
        shutil.copy(ROOT / ".dockerignore", self.docker.parent)
        pager = with_a_pager(folder)["pager"]
        own = self.write({"vllm": self.vllm | {"deploy": None}, "stallscope": {"deploy": None}, "pager": pager})
        self.own_values = {"TOKEN": self.token, "10.0.0.5": "127.0.0.1", "/mnt/incidents": self.bundles}
        self.own_values |= {f"https://{name}.example/hook": "http://pager/" for name in ("pager", "tickets")}
        self.own_values["production.yaml"] = f"production.yaml:{own}"
        files = [*blocks(PRODUCTION, "Configure", "ini"), *blocks(PRODUCTION, "Configure", "yaml")]
        for name, text in zip((".env", "production.yaml", "receivers.yaml"), files, strict=True):
            (self.docker / name).write_text(filled_in(text, self.own_values))
        self.project = Project(stack, self.engine, self.docker)
        self.terminal = stack.enter_context(Terminal(folder / "terminal", self.engine.variables, self.docker))

    def change_settings(self, change):
        [apply] = commands(PRODUCTION, "Step 2: Patch and drain")
        (self.docker / ".env").write_text(change((self.docker / ".env").read_text()))
        (self.faults.folder / "order").unlink(missing_ok=True)
        self.terminal.run(apply)
        self.until(self.completes, START_SECONDS)
        self.diagnosis_when(lambda found: found["status"] == "healthy")

    def haproxy(self, step):
        [backend] = blocks(PRODUCTION, step, "haproxy")
        head = "defaults\n mode http\n timeout connect 5s\n timeout client 60s\n timeout server 60s\n"
        head += "frontend clients\n bind 127.0.0.1:8080\n default_backend chat\n"
        (self._folder / "haproxy.cfg").write_text(head + filled_in(backend, self.own_values))
        command = ["haproxy", "-db", "-f", "haproxy.cfg"]
        return self.engine.inside(Job, command, self._folder / f"{step}.log")

    def balancer_status(self):
        answer = self.engine.request("GET", "http://127.0.0.1:8080/v1/models")
        return answer is not None and answer.status_code

    def critical_alerts(self, status):
        sent = (alert for message in self.project.pages() for alert in message["alerts"])
        return [alert for alert in sent if (alert["labels"]["severity"], alert["status"]) == ("critical", status)]


@pytest.fixture
def production(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Production(stack, tmp_path)


def observe(production):
    start, doctor = commands(PRODUCTION, "Step 1: Observe")
    production.terminal.run(start, seconds=900)
    production.until(production.completes, START_SECONDS)
    production.terminal.run(doctor)
    assert production.engine.request("GET", "http://127.0.0.1:9828/diagnose").status_code == 401

    production.hang()

    [alert] = production.until(lambda: production.critical_alerts("firing"))
    [incident] = production.get("/incidents")["incidents"]
    assert alert["annotations"]["summary"] == "chat: collective_mismatch (proved), culprit rank1"
    assert alert["annotations"]["incident_url"] == f"http://127.0.0.1:9828/?incident={incident['id']}"
    assert alert["annotations"]["runbook_url"] == "https://git.example/stallscope/docs/runbook.md#stallscopeskew"
    production.until((production.bundles / f"stallscope-{incident['id']}.tar.gz").exists)


def follow_the_runbook(production):
    [alias] = (line for line in commands(RUNBOOK, "Where to run the commands") if line.endswith("# Compose"))
    [save] = commands(RUNBOOK, "Restart vLLM")
    production.terminal.run(alias)

    assert "Culprits: rank1" in production.terminal.run("stallscope diagnose", expects=1).output
    assert "collective_mismatch" in production.terminal.run("stallscope history").output
    production.terminal.run(save, expects=1)
    assert json.loads((production.docker / "hang.json").read_text())["status"] == "hung"


def patch_and_drain(production):
    production.change_settings(lambda settings: settings.replace("STALLSCOPE_PROBE=observe\n", ""))
    production.until(lambda: production.critical_alerts("resolved"))
    with production.haproxy("Step 2: Patch and drain") as haproxy:
        production.until(lambda: production.balancer_status() == 200)

        production.hang()

        production.until(lambda: production.balancer_status() == 503)
        assert "code: 503" in haproxy.log


def rescue(production):
    [added] = blocks(PRODUCTION, "Step 3: Rescue", "ini")
    production.change_settings(lambda settings: settings + added)
    for check in commands(PRODUCTION, "Step 3: Rescue"):
        production.terminal.run(check)
    with production.haproxy("Step 3: Rescue") as haproxy:
        production.until(lambda: production.balancer_status() == 200)
        production.faults.order("skip_gather", 1, after=3)

        body = {"model": "tiny", "prompt": "w5 w6 w7", "max_tokens": 20, "ignore_eos": True}
        answer = production.engine.request("POST", "http://127.0.0.1:8080/v1/completions", 30, json=body)

        assert answer.status_code == 503
        production.until(lambda: 'result="ended"} 1' in production.get("/metrics"))
        assert "code: 503" in haproxy.log
        production.until(production.completes, START_SECONDS)
        production.until(lambda: production.balancer_status() == 200)
    # Which event it is depends on whether the request got a token after the ranks had diverged.
    [ended] = (event for event in production.get("/incidents")["incidents"][0]["events"] if event["requests"])
    assert ended["event"] in ("requests_failed", "wrong_answers_stopped")


@pytest.mark.needs("haproxy")
def test_the_production_set_up_from_its_first_step_to_its_last(production):
    observe(production)
    follow_the_runbook(production)
    patch_and_drain(production)
    rescue(production)
