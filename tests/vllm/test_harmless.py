"""When the probe cannot work, it says so once, and vLLM serves on."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.namespaces import NEEDS_ROOT
from tests.vllm.environments import CURRENT
from tests.vllm.servers import EAGER, ON_CPU_RUNNER, TP, Server

pytestmark = pytest.mark.release(CURRENT)

OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def probe_lines(server):
    return [line for line in server.log.splitlines() if "stallscope: " in line and "Watching" not in line]


@pytest.mark.parametrize(
    ("mount", "reason"),
    [
        (None, "Not a directory"),
        ("size=512k", "No space left on device"),
        ("ro", "Read-only file system"),
    ],
    ids=["missing", "full", "read-only"],
)
@pytest.mark.thorough
def test_an_unusable_journal_folder(tmp_path, mount, reason):
    folder, under = tmp_path / "journals", []
    if mount:
        if subprocess.run([*OWN_MOUNTS, "true"], check=False).returncode:
            pytest.skip("this user may not make a mount namespace")
        folder.mkdir()
        under = [*OWN_MOUNTS, "sh", "-c", f'mount -t tmpfs -o {mount} none "$STALLSCOPE_DIR" && exec "$@"', "sh"]
    else:
        # A missing folder is simply made, unless it cannot be.
        (tmp_path / "file").touch()
        under = ["env", f"STALLSCOPE_DIR={tmp_path / 'file' / 'journals'}"]

    with Server(tmp_path, [*EAGER, *ON_CPU_RUNNER], under=under) as server:
        assert server.complete()
        [line] = probe_lines(server)
        assert reason in line
        assert "Set STALLSCOPE_DIR" in line
        diagnosis = server.diagnose()
        assert diagnosis["status"] == "unknown"
        assert "cannot see any probe" in diagnosis["blind_spots"][0]


@pytest.mark.swallows("no longer recording operations")
def test_a_deleted_folder_an_error_in_a_hook_and_a_stopped_or_killed_sidecar(tmp_path):
    with Server(tmp_path, TP, faults=True) as server:
        expected = server.complete(tokens=20)

        shutil.rmtree(tmp_path / "journals")
        assert server.complete(tokens=20) == expected
        assert "was deleted" in server.status_becomes("unknown")["blind_spots"][0]

        server.order("break_probe", 1, after=7)
        assert server.complete(tokens=20) == expected
        diagnosis = server.diagnosis_when(lambda each: "rank1 does not record operations" in each["blind_spots"][0])
        assert (diagnosis["status"], diagnosis["findings"], server.incidents()) == ("unknown", [], [])
        [line] = probe_lines(server)
        assert "no longer recording operations" in line

        server.process.send_signal(signal.SIGSTOP)
        assert server.complete(tokens=20) == expected
        server.process.kill()
        server.process.wait()
        assert server.complete(tokens=20) == expected


@NEEDS_ROOT
@pytest.mark.thorough
def test_a_full_disk_and_a_failing_py_spy(tmp_path):
    (tmp_path / "state").mkdir()
    py_spy = Path(sys.executable).with_name("py-spy")
    damage = f"mount -t tmpfs -o size=4k none state; cp {py_spy} state/filler; mount --bind /bin/false {py_spy}"
    with Server(
        tmp_path, TP, faults=True, around=["unshare", "--mount", "sh", "-c", f'{damage}; exec "$@"', "sh"]
    ) as server:
        expected = server.complete(tokens=20)
        server.order("wrong_dtype", 1, after=7)
        server.complete()

        diagnosis = server.diagnosis_when(lambda each: any("py-spy failed" in spot for spot in each["blind_spots"]))
        assert diagnosis["findings"][0]["culprits"] == ["rank1"]
        server.until(lambda: server.metric("source_up", source="incidents") == [0])
        assert (len(server.incidents()), server.log.count("No space left on device). They are kept in memory")) == (
            1,
            1,
        )
        assert len(server.complete(tokens=20).split()) == len(expected.split())
