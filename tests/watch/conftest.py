import contextlib

import pytest

from tests.support.lock_holders import LockHolders


@pytest.fixture
def start(a_job, monkeypatch):
    """Starts a simulated job whose locks real processes hold."""
    monkeypatch.setattr("stallscope.watch.recovery._FRONT_END_SECONDS", 0)
    monkeypatch.setattr("stallscope.evidence.gather._OUTPUT_WAIT_SECONDS", 0)
    with contextlib.ExitStack() as stack:

        def start(**layout):
            job = a_job(tp=2, **layout).warm()
            job.holders = stack.enter_context(contextlib.closing(LockHolders(job)))
            return job

        yield start
