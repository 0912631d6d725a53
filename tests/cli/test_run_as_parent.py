"""`stallscope run` is a sound PID 1 and a transparent parent."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.miniature import JOINS
from tests.support.namespaces import NEEDS_ROOT
from tests.support.processes import STALLSCOPE, Sidecar

pytestmark = pytest.mark.slow


COUNTS_SIGNALS = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGWINCH, signal.SIGRTMIN, signal.SIGTERM})
if sys.argv[1:]:
    os.setsid()
print("up", flush=True)
while (number := signal.sigwait({signal.SIGINT, signal.SIGWINCH, signal.SIGRTMIN, signal.SIGTERM})) != signal.SIGTERM:
    print("got", int(number), flush=True)
"""


def run(tmp_path, *command, around=(), **options):
    flags = ["--port", "0", "--dir", tmp_path / "journals", "--state-dir", tmp_path / "state"]
    command = [*around, STALLSCOPE, "run", *flags, "--", *command]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False, **options)


@pytest.mark.parametrize("leaves_the_group", [False, True])
def test_a_signal_arrives_once_whether_it_is_sent_to_the_group_or_to_the_parent(tmp_path, leaves_the_group):
    sent = [
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGINT),
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGWINCH),
    ]
    with Sidecar(tmp_path, [sys.executable, "-c", COUNTS_SIGNALS, *["alone"] * leaves_the_group]) as parent:
        parent.until(lambda: "up\n" in parent.log)
        for count, (send, number) in enumerate(sent, 1):
            send(parent.process.pid, number)
            # Signals are passed on in turn, so once this one has come, no second copy of the first is on its way.
            parent.until(lambda: parent.log.count("got") >= 2 * count - 1)  # noqa: B023
            parent.process.send_signal(signal.SIGRTMIN)
            parent.until(lambda: parent.log.count(f"got {signal.SIGRTMIN:d}") == count)  # noqa: B023

        assert (parent.stop(), parent.log.count("got 2\n"), parent.log.count("got")) == (0, 3, 8)


def test_the_exit_status_is_kept_and_sigchld_stays_ignored_for_the_command(tmp_path):
    script = "import signal, sys; sys.exit(7 if signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN else 1)"

    done = run(tmp_path, sys.executable, "-c", script, preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN))

    assert (done.returncode, "Traceback" in done.stderr) == (7, False)


@NEEDS_ROOT
def test_as_pid_1_it_reaps_orphans(tmp_path):
    script = """
        orphans=$(for n in 1 2 3; do sleep 0.1 >/dev/null & echo $!; done)
        for try in $(seq 300); do
            left=; for pid in $orphans; do [ ! -e /proc/$pid ] || left=1; done
            [ -n "$left" ] || exit 7
            sleep 0.1
        done
    """

    assert run(tmp_path, "sh", "-c", script, around=["unshare", "--pid", "--fork", "--mount-proc"]).returncode == 7


@NEEDS_ROOT
@pytest.mark.parametrize("mode", ["rw", "ro"])
def test_on_a_read_only_root_the_command_runs_with_the_probe_if_any_folder_takes_it(tmp_path, mode):
    mounts = [f"mount -t tmpfs -o {mode} none /dev/shm"]
    mounts += [f"mount --bind {each} {each} && mount -o remount,bind,ro {each}" for each in ("/tmp", "/var/tmp")]
    around = ["unshare", "--mount", "sh", "-c", f'{" && ".join(mounts)} && cd /proc && exec "$@"', "sh"]
    env = {key: value for key, value in os.environ.items() if key not in ("TMPDIR", "TEMP", "TMP", "PYTHONPATH")}

    done = run(tmp_path, "sh", "-c", 'ls "$PYTHONPATH"; exit 7', around=around, env=env)

    assert (done.returncode, "stallscope_probe" in done.stdout) == (7, mode == "rw")
    assert ("Set TMPDIR" in done.stderr) == (mode == "ro")


def test_a_clean_stop_leaves_no_journal_and_a_crash_keeps_them_until_the_next_start(tmp_path):
    def journals():
        return len(list(tmp_path.glob("journals/*.journal")))

    assert (run(tmp_path, sys.executable, "-c", JOINS).stdout, list(tmp_path.glob("journals/*"))) == ("joined\n", [])
    assert (
        run(tmp_path, sys.executable, "-c", f"{JOINS}import os; os.kill(os.getpid(), 9)").returncode,
        journals(),
    ) == (137, 1)
    assert (run(tmp_path, sys.executable, "-c", JOINS).returncode, journals()) == (0, 0)


def test_probe_and_sidecar_read_a_tilde_alike(tmp_path):
    env = {**os.environ, "HOME": str(tmp_path), "STALLSCOPE_DIR": "~/journals"}

    subprocess.run([sys.executable, "-c", JOINS], env=env, cwd=tmp_path, check=True)

    assert (
        "rank0" in subprocess.run([STALLSCOPE, "diagnose"], env=env, capture_output=True, text=True, check=False).stdout
    )


def test_idle_connections_do_not_silence_health(tmp_path):
    with Sidecar(tmp_path, around=["prlimit", "--nofile=1024:1024"]) as sidecar, contextlib.ExitStack() as stack:
        flood = (
            "import socket, sys; kept = [socket.create_connection(('127.0.0.1', int(sys.argv[1]))) for _ in range(600)]"
        )
        command = [sys.executable, "-c", f"{flood}; print(flush=True); input()", str(sidecar.port)]
        for _ in range(2):
            client = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(client.kill)
            assert client.stdout.readline() == b"\n"

        with socket.create_connection(("127.0.0.1", sidecar.port), timeout=20) as fresh:
            fresh.sendall(b"GET /health HTTP/1.1\r\nHost: sidecar\r\n\r\n")
            assert fresh.recv(12) == b"HTTP/1.1 200"
        assert "Too many open files" not in sidecar.log
