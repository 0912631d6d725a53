"""STALLSCOPE_AUTOSTART, with the folder that `install-probe --with-sidecar` writes, beside the miniature engine."""

import contextlib
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest

from stallscope import settings
from stallscope_probe import autostart
from tests.support import miniature
from tests.support.processes import HTTP, Job, Sidecar, answers, free_port, has_evidence, sidecars, stallscope, until

pytestmark = pytest.mark.slow


@pytest.fixture
def place(tmp_path):
    port = free_port()
    chosen = {"autostart": "on", "port": port, "dir": tmp_path / "journals", "state_dir": tmp_path / "state"}
    env = {**os.environ, **{f"STALLSCOPE_{name.upper()}": str(value) for name, value in chosen.items()}}
    yield SimpleNamespace(folder=tmp_path, env=env, url=f"http://127.0.0.1:{port}")
    for process in sidecars(tmp_path):
        process.kill()


@pytest.mark.thorough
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

        until(lambda: "Stack of rank1" in "".join(job.log for job in ranks))
        [line] = (line for job in ranks for line in job.log.splitlines() if "/?incident=" in line)
        assert "collective_mismatch (proved), culprit rank1" in line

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


@pytest.mark.thorough
def test_a_neighbour_that_asks_only_for_reports_outlives_the_vllm_that_asks_for_kills(place):
    with contextlib.ExitStack() as stack:
        start_idle(stack, place, STALLSCOPE_ON_HANG="terminate")
        until(lambda: answers(f"{place.url}/health"), 60)
        ranks = {}
        for on_hang in ("report", "terminate"):
            place.env["STALLSCOPE_ON_HANG"] = on_hang
            ranks[on_hang] = miniature.start(stack, place, on_hang)
            until(lambda jobs=ranks[on_hang]: any(" hung at " in job.log for job in jobs), 90)

        assert [job.wait() for job in ranks["terminate"]] == [-signal.SIGKILL] * 2
        assert [job.process.poll() for job in ranks["report"]] == [None, None]


def start_idle(stack, place, name="vllm", **variables):
    """A process with the probe and no torch, in the test's folder."""
    program = f"import logging; logging.basicConfig(level='INFO'){miniature.JOINS}time.sleep(600)"
    command = [sys.executable, "-I", "-c", program]
    return stack.enter_context(Job(command, place.folder / f"{name}.log", {**place.env, **variables}))


def errors(job):
    return [line for line in job.log.splitlines() if line.startswith("ERROR")]


@pytest.mark.thorough
def test_it_runs_nothing_from_the_working_folder_and_outlives_a_mistyped_setting(place):
    (place.folder / "secrets.py").write_text("raise SystemExit('the wrong secrets.py')")
    with contextlib.ExitStack() as stack:
        vllm = start_idle(stack, place, STALLSCOPE_ON_HANG="terminat")

        until(lambda: answers(f"{place.url}/health") and errors(vllm), 60, lambda: vllm.log)

        [error] = errors(vllm)
        assert "STALLSCOPE_ON_HANG is 'terminat'" in error
        assert vllm.log.count("started a sidecar") == 1
        assert {file.stat().st_mode & 0o777 for file in place.folder.glob("journals/*.settings")} == {0o600}


@pytest.mark.parametrize(
    ("variables", "leaves_settings"),
    [({}, False), ({"ON_HANG": "report"}, True), ({"ON_HANG": "terminate", "SUPERVISOR": "run"}, False)],
)
def test_a_vllm_without_autostart_leaves_its_wish_unless_it_has_a_sidecar_of_its_own(
    a_job, monkeypatch, variables, leaves_settings
):
    for name, value in variables.items():
        monkeypatch.setenv(f"STALLSCOPE_{name}", value)
    job = a_job()

    autostart.begin(job.frontend.recorder)

    assert len(list(job.folder.glob("*.settings"))) == leaves_settings


@pytest.mark.swallows("a_missing_library")
def test_a_sidecar_that_cannot_start_gives_one_error_with_the_reason(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(autostart, "_WITHOUT_WORKING_FOLDER", "import a_missing_library")
    caplog.set_level("INFO")

    for _ in range(4):
        until(lambda: autostart._start_if_absent(str(tmp_path)))

    assert [record.levelname for record in caplog.records] == ["INFO", "ERROR"]
    assert "No module named 'a_missing_library'" in caplog.text
