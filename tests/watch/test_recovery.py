import contextlib
import os
import signal

import pytest

from tests.support import miniature
from tests.support.namespaces import NEEDS_ROOT
from tests.support.processes import Sidecar, has_evidence, ranks
from tests.support.sidecars import SteppedSidecar, watch
from tests.support.stories import hung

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


@pytest.mark.thorough
@NEEDS_ROOT
def test_a_sidecar_in_a_pid_namespace_of_its_own_says_that_it_cannot_kill(tmp_path):
    container = ["unshare", "--fork", "--pid", "--mount-proc"]
    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(Sidecar(tmp_path, around=container, on_hang="terminate"))
        assert "STALLSCOPE_ON_HANG cannot kill" in sidecar.log
        bad = miniature.start(stack, sidecar, "bad")

        sidecar.until(lambda: sidecar.metric("terminations_total", result="refused_unprivileged") == [1], 90)

        assert sum(sidecar.metric("terminations_total", result="ended")) == 0
        assert [job.process.poll() for job in bad] == [None, None]
        assert sidecar.incidents()[0]["terminated"] is None


@pytest.fixture
def hang(start):
    """Each call hangs a new start of one deployment under a new sidecar, and tells whether that ended it."""

    def hang(**options):
        job = hung(start())
        watch(SteppedSidecar(folder=job.folder, on_hang="terminate", **options))
        return not job.holders.living()

    return hang


def test_the_rate_limit_outlasts_the_sidecar(hang, caplog):
    assert [hang() for _ in range(4)] == [True, True, True, False]
    assert "3 times in the last hour" in caplog.text


def test_nothing_is_ended_whose_evidence_cannot_be_stored(hang, tmp_path, caplog):
    (tmp_path / "file").touch()

    assert not hang(state=tmp_path / "file" / "state")
    assert "cannot be stored" in caplog.text
