"""One thread changes the sidecar's state, and the others see only whole views of it."""

import threading
from unittest import mock

from stallscope.watch.loop import Inbox, Loop
from tests.support.processes import until
from tests.support.sidecars import SteppedSidecar, with_wrong_dtype


def test_no_other_thread_takes_a_turn(a_job):
    job, threads, turn = with_wrong_dtype(a_job(tp=2)), set(), Loop.turn
    sidecar = SteppedSidecar(job)

    def noted(loop):
        threads.add(threading.current_thread().name)
        turn(loop)

    with job.locks(), mock.patch.object(Loop, "turn", noted):
        sidecar.start()
        until(lambda: sidecar.diagnosis().processes[0].scheduler_output and sidecar.diagnosis(stacks=True))
        sidecar.stop()

    assert threads == {"MainThread", "loop"}


def test_a_view_stays_as_it_was_published(a_job):
    job = a_job(tp=2).warm()
    sidecar = SteppedSidecar(job)
    sidecar.step()
    view, tally = sidecar._loop.view, sidecar.tally()

    with_wrong_dtype(job)
    sidecar.step_until_stored()

    assert ([each.status for each in view.assessments], view.tally.incidents, tally.incidents) == (["healthy"], {}, {})
    assert all(view.tally.sources_up.values()) and not all(sidecar.tally().sources_up.values())


def test_a_stuck_loop_is_left_only_the_latest_result():
    inbox, received = Inbox(), []
    for result in range(3):
        inbox.put(received.append, result)

    inbox.deliver()
    inbox.deliver()

    assert received == [2]
