"""Installed outside the checkout, as a user would install it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("source", [from_a_wheel, from_git])
def test_the_demo_runs(tmp_path, source):
    url, venv = source(tmp_path), tmp_path / "venv"
    check(UV, "venv", "--python", sys.executable, venv, cwd=tmp_path)
    check(UV, "pip", "install", "--python", venv, f"stallscope @ {url}", cwd=tmp_path)
    without_torch = subprocess.run([venv / "bin" / "stallscope", "demo"], capture_output=True, text=True, check=False)
    assert (without_torch.returncode, "[demo]" in without_torch.stderr) == (2, True)

    check(ROOT / "scripts" / "install-torch", UV, venv, cwd=tmp_path)
    check(UV, "pip", "install", "--python", venv, f"stallscope[demo] @ {url}", cwd=tmp_path)
    report = check(venv / "bin" / "stallscope", "demo", cwd=tmp_path)

    assert "rank1 skipped the all-reduce" in report
    assert "the ranks part here" in report
    assert str(ROOT / "watchdog") not in report
    shutil.rmtree(venv)
