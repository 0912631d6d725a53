"""STALLSCOPE_AUTOSTART, with the folder that `install-probe --with-sidecar` writes, beside the miniature engine."""

import contextlib
import os
import shutil
from types import SimpleNamespace

import psutil
import pytest

from stallscope import settings
from tests.support import miniature
from tests.support.processes import HTTP, Sidecar, answers, free_port, has_evidence, sidecars, stallscope, until

pytestmark = pytest.mark.slow


@pytest.fixture
def place(tmp_path):
    port = free_port()
    chosen = {"autostart": "on", "port": port, "dir": tmp_path / "journals", "state_dir": tmp_path / "state"}
    env = {**os.environ, **{f"STALLSCOPE_{name.upper()}": str(value) for name, value in chosen.items()}}
    yield SimpleNamespace(folder=tmp_path, env=env, url=f"http://127.0.0.1:{port}")
    for process in sidecars(tmp_path):
        process.kill()


def test_one_sidecar_starts_apart_from_the_ranks_comes_back_and_ends_after_them(place):
    probe = place.folder / "probe"
    assert stallscope("install-probe", "--with-sidecar", probe).returncode == 0
    place.env["PYTHONPATH"] = str(probe)
    with contextlib.ExitStack() as stack:
        ranks = [miniature.start_rank(stack, place, rank, under=["taskset", "-c", "0"]) for rank in (0, 1)]
        until(lambda: answers(f"{place.url}/health") and has_evidence(HTTP.get(f"{place.url}/diagnose").json()), 90)
        [first] = sidecars(place.folder)
        assert {
            each.path for each in first.memory_maps() if ".so" in each.path and not each.path.startswith(str(probe))
        } == set()
        assert first.cpu_affinity() == psutil.Process().cpu_affinity()
        assert [each for job in ranks for each in psutil.Process(job.process.pid).children()] == []
        held = [os.readlink(f"/proc/{first.pid}/fd/{number}") for number in (0, 1, 2)]
        assert held == ["/dev/null", *[str(place.folder / f"journals/sidecar-{os.getuid()}.log")] * 2]

        first.kill()

        [second] = until(lambda: [each for each in sidecars(place.folder) if each != first])
        until(lambda: answers(f"{place.url}/health") and HTTP.get(f"{place.url}/ready").status_code == 503, 60)
        assert ([job.process.poll() for job in ranks], sidecars(place.folder)) == ([None, None], [second])
    until(lambda: not sidecars(place.folder), 60)
    assert len(list(place.folder.glob("state/incidents/2*"))) == 1
    assert [each.name for each in probe.iterdir() if each.name.isidentifier()] == ["stallscope_probe"]
    shutil.rmtree(probe)


def test_none_starts_where_one_watches_already(place):
    (place.folder / "journals").mkdir()
    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(Sidecar(place.folder))
        miniature.start(stack, place, "watched")

        sidecar.status_becomes("hung", 90)

        assert list(place.folder.glob("journals/*.log")) == []


def test_a_service_called_stallscope_does_not_set_the_port(monkeypatch):
    monkeypatch.setenv("STALLSCOPE_PORT", "tcp://10.96.0.7:9828")

    assert (settings.load().port, settings.load(port=1).port) == (9828, 1)
