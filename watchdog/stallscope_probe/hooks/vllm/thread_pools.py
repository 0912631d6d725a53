"""Finds a job that is stuck in a thread pool, such as the one in which vLLM tokenizes.

It outlasts the requests that wait for it. So it tells that a drained server is still stuck, though nobody asks.
"""

import sys
import traceback
import weakref
from types import FrameType
from typing import Any, NamedTuple

from stallscope_probe.recording.ledger import SECOND

# A smaller pool may be meant to run one job for ever. If it is stuck, the requests that follow show in its queue.
_LEAST_FULL_POOL = 3


class _Job(NamedTuple):
    frame: FrameType
    since: int


class PoolWatch:
    def __init__(self) -> None:
        self._jobs: dict[Any, _Job] = {}
        self.busy_thread: int | None = None
        """The one that has been at the same job the longest."""
        self.blocked: dict[str, object] | None = None
        """Set while a pool has no thread for another job, and all its threads stay at the jobs that they have."""

    def look(self, now: int, *, is_wanted: bool) -> None:
        earlier, self._jobs, self.busy_thread, self.blocked = self._jobs, {}, None, None
        module = sys.modules.get("concurrent.futures.thread")
        if not is_wanted or module is None:
            return
        try:
            queues = dict(getattr(module, "_threads_queues", {}))
        except RuntimeError:  # a pool has just started a thread
            self._jobs = earlier
            return
        frames = sys._current_frames()
        for thread in queues:
            stack = traceback.walk_stack(frames[thread.ident]) if thread.ident in frames else ()
            if job := next((frame for frame, _ in stack if frame.f_code is module._WorkItem.run.__code__), None):
                self._jobs[thread] = known if (known := earlier.get(thread)) and known.frame is job else _Job(job, now)
        lasting = [thread for thread, job in self._jobs.items() if now - job.since >= SECOND]
        lasting.sort(key=lambda thread: self._jobs[thread].since)
        self.busy_thread = lasting[0].ident if lasting else None
        for thread in lasting:
            pool = [other for other, queue in queues.items() if queue is queues[thread]]
            is_exhausted = queues[thread].qsize() > 0 or len(pool) >= max(_LEAST_FULL_POOL, _max_threads(thread))
            if is_exhausted and all(other in lasting for other in pool):
                self.blocked = {"thread": thread.name[:80], "since": max(self._jobs[t].since for t in pool) / SECOND}
                return


def _max_threads(thread: Any) -> int:
    """A pool's thread has a weak reference to its executor as its first argument."""
    owner = next(iter(getattr(thread, "_args", ())), None)
    return getattr(owner() if isinstance(owner, weakref.ref) else None, "_max_workers", sys.maxsize)
