"""Installed outside the checkout, as a user would install it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support.processes import Sidecar

pytestmark = pytest.mark.slow


ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def check(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def from_a_wheel(folder):
    check(UV, "build", "--out-dir", folder / "dist", ROOT, cwd=folder)
    return next(folder.glob("dist/*.whl")).as_uri()


def from_git(folder):
    """A repository of the working tree, so that what is tested is what is about to be committed."""
    shutil.copytree(ROOT, folder / "repository", ignore=shutil.ignore_patterns(".*", "tests", "__pycache__"))
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m."],
    ):
        check("git", *arguments, cwd=folder / "repository")
    return f"git+{(folder / 'repository').as_uri()}"


def hot_path_in(venv):
    program = "from stallscope_probe.recording import compiled; print(compiled.hot_path())"
    return check(venv / "bin" / "python", "-c", program, cwd=venv)


def test_without_a_compiler_it_installs_all_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    url, venv = from_a_wheel(tmp_path), tmp_path / "venv"
    check(UV, "venv", "--python", sys.executable, venv, cwd=tmp_path)
    check(UV, "pip", "install", "--no-deps", "--python", venv, f"stallscope @ {url}", cwd=tmp_path)

    assert (url.endswith("-py3-none-any.whl"), "there is no compiled part" in hot_path_in(venv)) == (True, True)


@pytest.mark.needs("cc")
@pytest.mark.parametrize("source", [from_a_wheel, from_git])
@pytest.mark.thorough
def test_the_demo_runs_and_run_catches_a_hang(tmp_path, source):
    url, venv = source(tmp_path), tmp_path / "venv"
    check(UV, "venv", "--python", sys.executable, venv, cwd=tmp_path)
    check(UV, "pip", "install", "--python", venv, f"stallscope @ {url}", cwd=tmp_path)
    without_torch = subprocess.run([venv / "bin" / "stallscope", "demo"], capture_output=True, text=True, check=False)
    assert (without_torch.returncode, "[demo]" in without_torch.stderr) == (2, True)

    check(ROOT / "scripts" / "install-torch", UV, venv, cwd=tmp_path)
    check(UV, "pip", "install", "--python", venv, f"stallscope[demo] @ {url}", cwd=tmp_path)
    report = check(venv / "bin" / "stallscope", "demo", cwd=tmp_path)

    assert "rank1 skipped the all-reduce" in report
    assert "the ranks diverge here" in report
    assert str(ROOT / "watchdog") not in report
    assert hot_path_in(venv).startswith("HotPath(twins=<module")

    ranks = (
        'for rank in 0 1; do python -m stallscope.demo.rank skipped-all-reduce $rank "$PWD/store" 0 <&0 & done; wait'
    )
    env = {**os.environ, "PATH": f"{venv / 'bin'}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    with mock.patch("tests.support.processes.STALLSCOPE", venv / "bin" / "stallscope"):
        sidecar = Sidecar(tmp_path / "run", ["bash", "-c", f"sleep 600 | {{ {ranks}; }}"], env)
    with sidecar:
        assert sidecar.status_becomes("hung", 90)["findings"][0]["culprits"] == ["rank1"]
    shutil.rmtree(venv)
