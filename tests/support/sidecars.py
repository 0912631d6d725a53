"""A real sidecar over simulated journals, stepped by hand."""

import contextlib
import threading
import time
from unittest import mock

from fastapi.testclient import TestClient

from stallscope.incidents.store import IncidentStore
from stallscope.incidents.tracker import IncidentTracker
from stallscope.settings import Settings
from stallscope.watch.sidecar import Sidecar
from stallscope_exporters.api import Access, create_app
from tests.support.processes import until


class SteppedSidecar(Sidecar):
    def __init__(self, *jobs, state=None, token=None, folder=None, outlets=lambda tracker: (), **settings):
        folder = folder or jobs[0].folder
        self.jobs, self.state = list(jobs), state or folder.with_name("state")
        self.tracker = tracker = IncidentTracker(IncidentStore(self.state))
        super().__init__(Settings.model_construct(dir=folder, **settings), tracker, outlets(tracker))
        self.http = TestClient(create_app(self, Access(token)), "http://localhost")

    def step(self):
        with self.jobs[0].locks(*self.jobs[1:]) if self.jobs else contextlib.nullcontext():
            self.poll()
            self.poll()
        self.incidents.flush()
        return self.http.get("/diagnose").json()

    def step_until_stored(self):
        """Until the evidence is in."""
        self.step()
        until(lambda: not self._loop.is_gathering and self.step() and not self._loop.is_gathering)
        return self.step()

    def health(self, deployment=None):
        answer = self.http.get("/health/vllm", params={"deployment": deployment} if deployment else {})
        return answer.status_code, answer.json()["status"]


def later(seconds):
    now = time.monotonic
    return mock.patch("time.monotonic", lambda: now() + seconds)


def with_wrong_dtype(job):
    job.warm().ranks[0].opens().issue(site="embedding")
    job.ranks[1].opens().issue(site="embedding", dtype="float16")
    return job


def watch(sidecar, seconds=2):
    """For long enough that any kill has been made."""
    with later(seconds):
        for _ in range(3):
            sidecar.step_until_stored()
        until(lambda: not any(thread.name == "terminate" for thread in threading.enumerate()))
    return sidecar
