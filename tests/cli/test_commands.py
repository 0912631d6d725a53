import json
import os
import pty
import signal
import socket
import subprocess
import sys
import time

import pytest

from tests.support.processes import STALLSCOPE, Sidecar, free_port, stallscope, until

pytestmark = pytest.mark.slow


@pytest.fixture
def env(tmp_path):
    return {**os.environ, "STALLSCOPE_DIR": str(tmp_path / "journals"), "STALLSCOPE_STATE_DIR": str(tmp_path / "state")}


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 7", 7), ("kill -KILL $$", 137)])
def test_run_passes_on_the_exit_status(env, script, status):
    assert stallscope("run", "--port", 0, "--", "sh", "-c", script, env=env).returncode == status


def test_the_exit_status_survives_a_probe_folder_that_cannot_be_removed(env, tmp_path):
    env = {**env, "TMPDIR": str(tmp_path), "PYTHONPATH": ""}
    script = 'mv "$PYTHONPATH" "$TMPDIR/moved" && touch "$PYTHONPATH" && exit 7'

    assert stallscope("run", "--port", 0, "--", "sh", "-c", script, env=env).returncode == 7


@pytest.mark.swallows("final check failed")
def test_the_exit_status_survives_an_error_in_the_sidecars_last_look(env):
    broken = "from stallscope.watch.sidecar import Sidecar; Sidecar.stop = lambda self: 1 / 0"
    program = f"{broken}; import runpy; runpy.run_path({str(STALLSCOPE)!r}, run_name='__main__')"
    command = [sys.executable, "-c", program, "run", "--port", "0", "--", "sh", "-c", "exit 7"]

    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    assert (done.returncode, "ZeroDivisionError" in done.stderr) == (7, True)


def test_run_passes_on_signals(tmp_path):
    with Sidecar(tmp_path, ["sh", "-c", "trap 'exit 42' TERM; echo up; while :; do sleep 0.1; done"]) as run:
        run.until(lambda: "up" in run.log)

        assert run.stop(signal.SIGTERM) == 42


def test_run_that_was_stopped_for_a_while_goes_on_and_sends_no_signal_of_its_own(tmp_path):
    script = "trap 'echo got' USR1; trap 'exit 42' TERM; echo up; while :; do sleep 0.1; done"
    with Sidecar(tmp_path, ["sh", "-c", script]) as run:
        run.until(lambda: "up" in run.log)
        run.process.send_signal(signal.SIGUSR1)
        run.until(lambda: "got" in run.log)

        run.process.send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        run.process.send_signal(signal.SIGCONT)
        run.until(lambda: run.get("/health").is_success)
        time.sleep(0.3)

        assert (run.stop(signal.SIGTERM), run.log.count("got")) == (42, 1)


def test_ctrl_c_reaches_the_command_once(env):
    script = "import signal, sys, time; got = []; signal.signal(2, lambda *_: got.append(1))"
    script += "; print('up'); time.sleep(3); sys.exit(len(got))"
    terminal, other_end = pty.openpty()
    command = ["setsid", "--ctty", "--wait", STALLSCOPE, "run", "--port", "0", "--", sys.executable, "-uc", script]
    with subprocess.Popen(command, stdin=other_end, stdout=subprocess.PIPE, env=env) as run:
        assert run.stdout.readline() == b"up\n"
        os.write(terminal, b"\x03")

        assert run.wait(60) == 1


def test_run_gives_any_python_the_plugin_and_keeps_the_users_settings(env):
    script = """
import importlib.metadata, os
[plugin] = importlib.metadata.entry_points(group="vllm.general_plugins")
plugin.load()()
print(plugin.name, os.environ["VLLM_PLUGINS"], os.environ["PYTHONPATH"].endswith(":/mine"))
"""
    env |= {"VLLM_PLUGINS": "theirs", "PYTHONPATH": "/mine"}

    done = stallscope("run", "--port", 0, "--", sys.executable, "-S", "-c", script, env=env)

    assert done.stdout == "stallscope theirs,stallscope True\n"


def test_a_port_in_use_stops_serve_but_never_the_command_of_run(env):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        serve, run = (
            stallscope("serve", "--port", port, env=env),
            stallscope("run", "--port", port, "echo", "hi", env=env),
        )

    assert (serve.returncode, run.returncode, run.stdout) == (2, 0, "hi\n")
    assert all("Address already in use" in done.stderr and "--port" in done.stderr for done in (serve, run))


def test_install_probe_writes_a_folder_that_others_can_read_and_replaces_an_older_one(tmp_path):
    (tmp_path / "probe" / "stallscope-0.0.1.dist-info").mkdir(parents=True)

    assert stallscope("install-probe", tmp_path / "probe", umask=0o077).returncode == 0

    assert (
        len(list(tmp_path.glob("probe/*.dist-info/entry_points.txt")))
        == len(list(tmp_path.glob("probe/*.dist-info")))
        == 1
    )
    assert all(path.stat().st_mode & 0o004 for path in tmp_path.glob("probe/**/*"))


@pytest.mark.parametrize(
    ("arguments", "variables", "status", "words"),
    [
        (["run", "--", "no-such-vllm"], {}, 127, "cannot start 'no-such-vllm'"),
        (["serve"], {"STALLSCOPE_STALL_SECONDS": "soon"}, 2, "STALLSCOPE_STALL_SECONDS (or --stall-seconds) is 'soon'"),
        (["serve", "--hang-seconds", "-1"], {}, 2, "greater than 0"),
        (["install-probe", "/dev/null/probe"], {}, 2, "Choose a writable folder"),
        (["serve", "--peers", "http://node2"], {}, 2, "is not HOST:PORT"),
        (["serve"], {"STALLSCOPE_ON_HANG": "kill"}, 2, "'report', 'terminate', 'terminate-confirmed' or 'rescue'"),
        (["serve"], {"STALLSCOPE_TOKEN": "\n"}, 2, "STALLSCOPE_TOKEN (or --token) is not usable"),
        (["diagnose", "--pid", "4194304"], {}, 2, "there is no process"),
        (["demo", "nonsense"], {}, 2, "Choose one of: skipped-all-reduce, medusa"),
        (["diagnose", "--url", "127.0.0.1:{port}"], {}, 2, "Is `stallscope serve` running there?"),
    ],
)
def test_bad_input_names_the_cause_and_the_next_step(env, arguments, variables, status, words):
    done = stallscope(*(each.format(port=free_port()) for each in arguments), env=env | variables)

    assert (done.returncode, "Traceback" in done.stderr) == (status, False)
    assert words in done.stderr


def test_with_no_probe_in_sight_nobody_can_tell(tmp_path):
    with Sidecar(tmp_path, token="sesame") as sidecar:
        for source in ([], ["--url", sidecar.url]):
            done = stallscope("diagnose", "--json", *source, env=sidecar.env)
            diagnosis = json.loads(done.stdout)
            assert (done.returncode, diagnosis["status"]) == (3, "unknown")
            assert "VLLM_PLUGINS" in diagnosis["blind_spots"][0]
        assert "Set STALLSCOPE_TOKEN" in stallscope("diagnose", "--url", sidecar.url).stderr
        assert sidecar.get("/health/vllm").status_code == 200
        assert sidecar.metric("status", status="unknown") == [1]
        assert sidecar.stop() == 0


def test_patches_lists_each_with_its_releases_and_config(env):
    listed = json.loads(stallscope("patches", "--json", env=env).stdout)["patches"]

    assert [each["id"] for each in listed] == [
        "medusa-tp",
        "eagle-dp-dummy-run",
        "drafter-skipped-near-max-len",
        "dp-dynamic-draft-count",
        "external-launcher-empty-step",
        "dp-duplicate-resume",
        "shm-lost-wakeup",
        "worker-error-unreported",
        "kv-null-block",
        "kv-load-draft-blocks",
        "flashinfer-autotune-cache",
    ]
    assert all(each["releases"] and each["config"] for each in listed)


@pytest.mark.parametrize(
    ("scenario", "verdict", "culprit", "bug"),
    [
        ("skipped-all-reduce", "collective_mismatch", "rank1", None),
        pytest.param("medusa", "collective_mismatch", "rank0", "medusa-tp", marks=pytest.mark.thorough),
        ("eagle", "step_skew", "rank1", "eagle-dp-dummy-run"),
        pytest.param(
            "empty-step", "collective_mismatch", "rank1", "external-launcher-empty-step", marks=pytest.mark.thorough
        ),
    ],
)
def test_the_demo_catches_its_hang_and_cleans_up(tmp_path, scenario, verdict, culprit, bug):
    done = stallscope("demo", scenario, "--json", env={**os.environ, "TMPDIR": str(tmp_path)})

    diagnosis = json.loads(done.stdout)
    finding = diagnosis["findings"][0]
    assert (done.returncode, finding["verdict"], finding["culprits"], finding["known_bug"]) == (
        0,
        verdict,
        [culprit],
        bug,
    )
    assert "miniature" in done.stderr
    assert all(process["stack"] and process["scheduler_output"] for process in diagnosis["processes"])
    until(lambda: not any(os.path.exists(f"/proc/{process['pid']}") for process in diagnosis["processes"]))
    assert list(tmp_path.glob("stallscope*")) == []
