import contextlib
import os
import signal
from unittest import mock

import pytest

from stallscope.watch import recovery
from tests.support import miniature
from tests.support.processes import Sidecar, has_evidence, ranks, until
from tests.support.sidecars import SteppedSidecar, with_wrong_dtype

pytestmark = pytest.mark.slow


def test_two_deployments_stay_apart_and_only_the_proved_hang_is_ended(tmp_path):
    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(Sidecar(tmp_path, on_hang="terminate", stall_seconds=1, hang_seconds=2))
        good = miniature.start(stack, sidecar, "good", healthy_steps=miniature.FOR_EVER)
        bad = miniature.start(stack, sidecar, "bad")

        assert [job.wait() for job in bad] == [-signal.SIGKILL] * 2
        [stored] = sidecar.stored_incidents()
        assert (stored["deployment"], bool(stored["terminated"])) == ("bad", True)
        assert has_evidence(stored["diagnosis"])
        assert {each["stack_source"] for each in ranks(stored["diagnosis"])} == {"py-spy"}
        sidecar.until(lambda: sidecar.metric("status", deployment="good", status="healthy") == [1])
        assert [sidecar.get(f"/health/vllm?deployment={name}").status_code for name in ("good", "bad")] == [200, 503]
        assert '"bad"' not in "".join(
            sidecar.get(f"/{r}?deployment=good").text for r in ("diagnose", "metrics", "incidents")
        )

        # A suspicion is never acted on, even once it counts as hung.
        os.kill(good[1].process.pid, signal.SIGSTOP)
        sidecar.until(lambda: sidecar.metric("status", deployment="good", status="hung") == [1])
        sidecar.until(
            lambda: any(p["native_stack"] for p in sidecar.get("/diagnose?deployment=good").json()["processes"])
        )
        os.kill(good[1].process.pid, signal.SIGCONT)
        sidecar.until(lambda: sidecar.metric("status", deployment="good", status="healthy") == [1])
        assert [job.process.poll() for job in good] == [None, None]


@pytest.fixture
def hang(a_job):
    """Each call hangs a new start of one deployment under a new sidecar, and tells whether that ended it."""

    def start(**options):
        job = with_wrong_dtype(a_job(tp=2))
        job.ranks[0].waits()
        sidecar = SteppedSidecar(job, terminates=True, **options)
        with mock.patch.object(recovery, "_kill") as kill, mock.patch("stallscope.rules.causes._PROOF_HANG_SECONDS", 0):
            until(lambda: sidecar.step() and (kill.called or sidecar.terminator._refused))
        for file in job.folder.iterdir():
            file.unlink()
        return kill.called

    return start


def test_the_rate_limit_outlasts_the_sidecar(hang, caplog):
    assert [hang() for _ in range(4)] == [True, True, True, False]
    assert "3 times in the last hour" in caplog.text


def test_nothing_is_ended_whose_evidence_cannot_be_stored(hang, tmp_path, caplog):
    (tmp_path / "file").touch()

    assert not hang(state=tmp_path / "file" / "state")
    assert "cannot be stored" in caplog.text
