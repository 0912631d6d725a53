"""The commands of the README and of "Getting started" that need no vLLM, as typed."""

import os
import sys
import time

import pytest

from stallscope import __version__
from tests.support.manual import Terminal, blocks, commands
from tests.support.processes import ROOT, answers, free_port, until

pytestmark = pytest.mark.slow

GUIDE = "docs/getting-started.md"


def test_the_demo_prints_the_readmes_report(tmp_path):
    demo, run_tests, _install, _serve = commands("README.md")
    [sample] = blocks("README.md", language="text")

    with Terminal(tmp_path / "terminal", os.environ) as terminal:
        assert sample in terminal.run(demo).output
    assert run_tests.partition("#")[0].strip() in (ROOT / ".ci/run").read_text().splitlines()


@pytest.mark.thorough
def test_the_readmes_install_command(tmp_path):
    _demo, _run_tests, install, _serve = commands("README.md")

    with Terminal(tmp_path / "terminal", os.environ) as terminal:
        terminal.run(f"{sys.executable} -m venv {tmp_path}/venv && source {tmp_path}/venv/bin/activate")
        terminal.run(install, seconds=900)

        assert terminal.run(f"{tmp_path}/venv/bin/stallscope --version").output == f"stallscope {__version__}\n"


@pytest.mark.needs("curl")
def test_getting_started_shows_a_hang_and_keeps_its_incident(tmp_path):
    port = free_port()
    settings = {
        "STALLSCOPE_PORT": port,
        "STALLSCOPE_DIR": tmp_path / "journals",
        "STALLSCOPE_STATE_DIR": tmp_path / "state",
    }
    env = os.environ | {name: str(value) for name, value in settings.items()} | {"no_proxy": "*"}
    sidecar, engine, ask_ready, diagnose, stop, history = commands(GUIDE, "Watch a hang")

    with Terminal(tmp_path / "terminal", env, own_values={"9828": port}) as terminal:
        for command in (*commands(GUIDE, "Install"), sidecar, engine):
            terminal.run(command)
        until(lambda: answers(f"http://127.0.0.1:{port}/health/vllm"), 60)
        until(lambda: not answers(f"http://127.0.0.1:{port}/health/vllm") or time.sleep(0.5), 150)

        assert "HTTP/1.1 503" in terminal.run(ask_ready).output
        until(lambda: "Stack of rank1" in terminal.run(diagnose, expects=1).output)
        report = terminal.run(diagnose, expects=1).output
        assert [words for words in ("hung", "collective_mismatch", "Culprits: rank1") if words not in report] == []

        terminal.run(stop)
        terminal.run("wait")
        assert "collective_mismatch" in terminal.run(history).output
