import sys
import threading
from types import SimpleNamespace

import pytest

from stallscope.evidence import gather, py_spy, stacks
from stallscope.model.diagnosis import ProcessReport
from stallscope.model.snapshot import Deployment, Frame, Identity, Process
from tests.support.processes import Job, until

NOTED = (Frame("noted", "worker.py", 1),)
NOTES = {"rank0": SimpleNamespace(stack=lambda: (2.0, NOTED), stacks=lambda of: None, scheduler_outputs=list)}
SLEEPER = """
import threading, time
def elsewhere(): time.sleep(60)
def stuck(secret): print('up', flush=True); time.sleep(60)
threading.Thread(target=elsewhere).start()
stuck('a prompt')
"""


@pytest.fixture
def pid(tmp_path):
    with Job([sys.executable, "-c", SLEEPER], tmp_path / "log") as job:
        until(lambda: job.log)
        yield job.process.pid


def of(pid, progress=1.0):
    process = Process("rank0", Identity("key", ("worker",)), pid=pid, progress=progress)
    return gather.gather(Deployment("tiny", (process,), 3.0), None, NOTES)


def test_the_main_threads_stack_comes_innermost_first(pid):
    evidence = of(pid)

    rank = evidence.processes["rank0"]
    assert ([frame.function for frame in rank.stack], rank.stack_source) == (["stuck", "<module>"], "py-spy")
    assert (rank.os["state"], evidence.problems) == ("sleeping", ())


def test_without_ptrace_the_probes_stack_stands_in(pid, tmp_path, monkeypatch):
    refusing = tmp_path / "py-spy"
    refusing.write_text("#!/bin/sh\necho 'Permission Denied: Try running again with elevated permissions' >&2; exit 1")
    refusing.chmod(0o755)
    monkeypatch.setattr(py_spy, "_program", lambda: str(refusing))

    evidence = of(pid)

    assert (evidence.processes["rank0"].stack, evidence.processes["rank0"].stack_source) == (NOTED, "probe")
    assert "the capability SYS_PTRACE" in evidence.problems[0].text
    assert evidence.sources_up == {"py-spy": False, "psutil": True, "scheduler": True}


@pytest.mark.swallows("task py-spy failed")
def test_a_source_that_raises_is_reported_as_failed_and_the_others_are_kept(pid, monkeypatch):
    monkeypatch.setattr(py_spy, "dump", lambda pid: 1 / 0)

    evidence = of(pid)

    assert [problem.text for problem in evidence.problems] == [
        "rank0: py-spy failed with an error, which is in the log."
    ]
    assert evidence.sources_up == {"py-spy": False, "psutil": True, "scheduler": True}


def test_an_empty_stack_from_py_spy_does_not_hide_the_probes(pid, tmp_path, monkeypatch):
    (empty := tmp_path / "py-spy").write_text("""#!/bin/sh\necho '[{"pid": 1, "frames": []}]'""")
    empty.chmod(0o755)
    monkeypatch.setattr(py_spy, "_program", lambda: str(empty))

    assert of(pid).processes["rank0"].stack == NOTED


def test_the_thread_that_runs_a_step_is_the_one_shown(tmp_path):
    with Job([sys.executable, "-c", SLEEPER.replace("elsewhere", "execute_model")], tmp_path / "log") as job:
        until(lambda: job.log)

        assert py_spy.main_stack(job.process.pid)[0].function == "execute_model"


def test_the_hooks_of_any_probe_are_left_out_and_a_patchs_own_frames_stay():
    files = ("hooks/steps.py", "hooks/vllm/steps.py", "recording/operation.py", "patches/rollout.py")
    patch = Frame("dummy_run_as_long_as_propose", "/opt/stallscope_probe/patches/eagle_dp_dummy_run.py", 1)

    hooks = [Frame("hooked", f"/opt/stallscope_probe/{file}", 1) for file in files]

    assert stacks.without_probe((*NOTED, *hooks, patch)) == (*NOTED, patch)


def test_a_hidden_process_is_not_traced_and_a_stack_from_before_its_last_move_is_not_shown():
    evidence = of(None, progress=2.5)

    assert evidence.processes["rank0"].stack is None
    assert "another PID namespace" in evidence.problems[0].text


@pytest.mark.slow
def test_a_source_that_hangs_costs_only_its_own_evidence(pid, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(gather, "_process_state", lambda _: release.wait())

    evidence = of(pid)
    release.set()

    assert evidence.processes["rank0"].stack_source == "py-spy"
    assert [spot.text for spot in evidence.problems] == ["rank0: psutil did not answer within 2.5 s."]


def test_equal_stacks_are_grouped_and_the_parting_frame_is_marked():
    def rank(number, *functions):
        stack = tuple(Frame(function, "f.py", 1) for function in functions)
        return ProcessReport(deployment="tiny", name=f"rank{number}", roles=("worker",), host="", pid=None, stack=stack)

    groups = stacks.grouped(
        [rank(0, "gather", "sample", "loop"), rank(1, "read", "loop"), rank(2, "gather", "sample", "loop")]
    )

    assert [(each.processes, each.stack[each.parts_at].function) for each in groups] == [
        (("rank0", "rank2"), "sample"),
        (("rank1",), "read"),
    ]
