"""The real image on a real Docker engine, with no privilege. Its containers use the engine's network namespace."""

import contextlib
import shutil
from pathlib import Path

import pytest

from tests.deploy.docker_engine import NEEDS_AN_ENGINE, Engine
from tests.support.monitoring import ROOT
from tests.support.processes import HTTP, Job, answers, by_name, free_port, has_evidence, ranks, sidecars, until
from tests.vllm import environments
from tests.vllm.environments import CURRENT, HERE
from tests.vllm.servers import TP_ASYNC, BareServer, Client

pytestmark = [pytest.mark.release(CURRENT), *NEEDS_AN_ENGINE]

IMAGE = "stallscope-under-test"
RUN = ["docker", "run", "--rm", "--network=host", "--no-healthcheck", "--pull=never"]
CONFINED = ["--user=4242:4242", "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        engine = Engine(stack, tmp_path_factory.mktemp("engine"))
        engine.run("docker", "build", "-q", "-f", "docker/Dockerfile", "-t", IMAGE, ".", cwd=ROOT)
        yield engine


@pytest.fixture
def volumes(engine, tmp_path):
    """As the init container leaves them."""
    for name in ("probe", "journals", "state"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o1777)
    writing = [f"--volume={tmp_path}/probe:/probe", IMAGE, "install-probe", "--with-sidecar", "/probe"]
    engine.run(*RUN, *CONFINED, *writing)
    yield tmp_path
    shutil.rmtree(tmp_path / "probe")


@contextlib.contextmanager
def container(engine, folder, name, *arguments):
    try:
        with Job([*RUN, f"--name={name}", *arguments], folder / f"{name}.log", engine.variables) as job:
            yield job
    finally:
        engine.run("docker", "rm", "--force", name, check=False)


def hang(server, url):
    def diagnose():
        return HTTP.get(f"{url}/diagnose").json()

    assert server.complete()
    until(lambda: answers(f"{url}/ready") and diagnose()["status"] == "healthy", explain=diagnose)
    server.order("skip_gather", 1, after=3)
    server.complete_in_background()
    diagnosis = until(lambda: has_evidence(found := diagnose()) and found, explain=diagnose)
    assert (diagnosis["findings"][0]["verdict"], diagnosis["findings"][0]["culprits"]) == (
        "collective_mismatch",
        ["rank1"],
    )
    assert "all_gather" in str(by_name(diagnosis)["rank0"]["stack"])
    assert {each["hot_path"] for each in ranks(diagnosis)} == {"compiled"}
    return {each["stack_source"] for each in ranks(diagnosis)}


def test_it_catches_a_hang_in_another_container(engine, volumes):
    server, port, venv = Client(), free_port(), environments.folder(CURRENT)
    env = environments.variables(CURRENT) | {"PYTHONPATH": f"{volumes}/probe:{HERE}/plugins", "FAULT_FOLDER": volumes}
    python = (venv / "bin/python").resolve().parents[1]
    env |= {"STALLSCOPE_DIR": volumes / "journals", "LD_LIBRARY_PATH": f"{python}/lib:/host-libraries"}
    shared = (venv, python, environments.models(), HERE / "plugins", volumes)
    flags = [*(f"--env={name}={value}" for name, value in env.items()), *(f"--volume={each}:{each}" for each in shared)]
    flags += [
        f"--volume={Path('/usr/lib/x86_64-linux-gnu')}:/host-libraries:ro",
        "--shm-size=1g",
        "--user=0",
        "--entrypoint=",
    ]
    own = [f"--volume={volumes}/journals:/run/stallscope", f"--volume={volumes}/state:/var/lib/stallscope"]
    with (
        container(engine, volumes, "sidecar", *CONFINED, *own, IMAGE, "serve", "--port", port),
        container(engine, volumes, "vllm", *flags, IMAGE, *server._command("llama", TP_ASYNC)) as job,
    ):
        server.folder = volumes
        until(lambda: job.process.poll() is not None or engine.inside(answers, f"{server.vllm_url}/health"), 240)
        assert job.process.poll() is None, job.log[-4000:]

        assert engine.inside(hang, server, f"http://127.0.0.1:{port}") == {"probe"}

        until(lambda: list(volumes.glob("state/incidents/2*/incident.json")))


def test_the_init_containers_folder_does_so_by_autostart(volumes):
    chosen = {
        "autostart": "on",
        "port": (port := free_port()),
        "dir": volumes / "journals",
        "state_dir": volumes / "state",
    }
    env = {f"STALLSCOPE_{name.upper()}": str(value) for name, value in chosen.items()}
    env |= {"PYTHONPATH": f"{volumes}/probe:{HERE}/plugins", "FAULT_FOLDER": str(volumes)}
    try:
        with BareServer(volumes, TP_ASYNC, variables=env) as server:
            assert hang(server, f"http://127.0.0.1:{port}") == {"py-spy"}
            assert (len(sidecars(volumes)), server.log.count("started a sidecar")) == (1, 1)
    finally:
        for process in sidecars(volumes):
            process.kill()
    assert sorted(each.name for each in volumes.glob("probe/stallscope_probe/**/*.so")) == [
        "hot_path.aarch64.abi3.so",
        "hot_path.x86_64.abi3.so",
    ]
