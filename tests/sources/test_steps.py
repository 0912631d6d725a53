import os

from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope.sources.steps import StepRing
from stallscope_probe.journal import layout
from stallscope_probe.journal.writer import Journal
from stallscope_probe.recording.recorder import Recorder


def test_any_run_of_readings_gives_what_one_fresh_reading_does(tmp_path):
    recorder = Recorder(Journal(str(tmp_path)))
    fd = recorder.journal._fd

    @given(st.lists(st.tuples(st.sampled_from([0, 0, 1, 2, 40, 300, 2100]), st.integers(0, 2)), max_size=12))
    @settings(max_examples=40)
    def check(plan):
        ring = StepRing(fd)
        for opened, passes in plan:
            recorder.forward_pass(draft=True)
            for _ in range(opened):
                recorder.open_step(layout.StepKind.REAL, recorder.step, 1)
            for _ in range(passes):
                recorder.forward_pass(draft=False)
            steps, fresh = ring.latest(recorder.step), tuple(StepRing(fd).latest(recorder.step))

            assert [step.serial for step in fresh] == list(range(1, recorder.step + 1))[-256:]
            assert (bool(steps), steps[-40:], steps[-999:], steps[:3]) == (bool(fresh), fresh[-40:], fresh, fresh[:3])
            assert not fresh or steps[-1] == fresh[-1]

    check()


def test_a_torn_step_keeps_its_last_whole_reading_and_rewriting_it_takes_no_memory(tmp_path):
    recorder = Recorder(Journal(str(tmp_path)))
    recorder.open_step(layout.StepKind.REAL, 7, 1)
    ring = StepRing(recorder.journal._fd)
    for _ in range(50):
        recorder.empty_step()
        ring.latest(1)
    os.pwrite(recorder.journal._fd, b"torn", layout.STEPS_OFFSET + layout.STEP.size + 16)

    steps = ring.latest(1)

    assert [(step.tokens, step.empty_steps) for step in steps] == [(7, 50)]
    assert len(steps.batches) == 1
