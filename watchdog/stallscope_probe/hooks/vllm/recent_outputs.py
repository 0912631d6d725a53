"""Keeps the scheduler outputs of the last few seconds, and notes in the journal those that a finding may need.

A step only appends to `recorder.outputs`. All else happens on the helper thread, or after an exception.
"""

import contextlib
import itertools
import os
import weakref
from collections import deque
from typing import Any

from stallscope_probe.hooks.vllm import sampling_params, scheduler_output
from stallscope_probe.hooks.vllm.scheduler_output import NewRequest
from stallscope_probe.journal import layout
from stallscope_probe.journal.writer import JournalFull
from stallscope_probe.recording.recorder import Recorder

_KEPT_LOOKS = 12  # three seconds of steps, which is enough for a sidecar on any node to find a divergence
_MOST_KEPT = 512
_NEWEST_NOTED = 4
_MOST_DESCRIBED = 128
_SPARE_REQUESTS = 64


class RecentOutputs:
    def __init__(self, recorder: Recorder) -> None:
        self._outputs, self._journal, self._marks = recorder.outputs, recorder.journal, recorder.marks
        self._link = os.path.join(recorder.journal.folder, recorder.journal.name + layout.STEP_SUFFIX)
        self._newest_at_looks = deque[int](maxlen=_KEPT_LOOKS)
        self._older_requests: dict[str, NewRequest] = {}
        """The unfinished requests whose first steps have been dropped. Only a first step has a request's details."""
        self._most_requests = _SPARE_REQUESTS
        self._asked_for = ""
        self._at_fault: dict[str, dict[str, object]] = {}
        """The step that raised and the step that a sidecar asked for. They stay in every later note."""

    def look(self) -> None:
        if self._outputs:
            self._answer_sidecar()
            self._drop_old_steps()

    def dump(self) -> None:
        """Notes the steps at fault and the newest steps, or as many of them as fit."""
        steps = list(self._outputs.copy())
        if not steps:
            return
        requests = self._requests(steps)
        newest = [_described(step, kept, requests) for step, kept in steps[-_NEWEST_NOTED:]]
        if "raise" in self._marks:
            self._at_fault.setdefault("raised", newest[-1])
        at_fault = [output for output in list(self._at_fault.values()) if output not in newest]
        for first in range(len(newest) + 1):
            with contextlib.suppress(JournalFull):
                self._journal.set_note("scheduler", at_fault + newest[first:])
                return

    def _answer_sidecar(self) -> None:
        """Ranks that diverge may go on making steps. A sidecar then names the step in a link beside the journal."""
        try:
            wanted = os.readlink(self._link)
        except OSError:
            return
        if wanted != self._asked_for:
            self._asked_for, steps = wanted, list(self._outputs.copy())
            for step, kept in (entry for entry in steps if str(entry[0]) == wanted):
                self._at_fault["asked"] = _described(step, kept, self._requests(steps))
                self.dump()

    def _drop_old_steps(self) -> None:
        outputs, looks = self._outputs, self._newest_at_looks
        if not looks or looks[-1] != outputs[-1][0]:
            looks.append(outputs[-1][0])
        oldest = looks[0] if len(looks) == _KEPT_LOOKS else 0
        while len(outputs) > _MOST_KEPT or (len(outputs) > _NEWEST_NOTED and outputs[0][0] < oldest):
            _, (_, _, new, _, _, finished) = outputs.popleft()
            for request_id in finished:
                self._older_requests.pop(request_id, None)
            for request in new:
                self._older_requests[request[0]] = request
        if len(self._older_requests) > self._most_requests:  # some finish in a step without tokens, which is not kept
            running = {request for _, kept in itertools.islice(outputs.copy(), 16) for request in kept[1]}
            self._older_requests = {key: request for key, request in self._older_requests.items() if key in running}
            self._most_requests = 2 * len(self._older_requests) + _SPARE_REQUESTS

    def _requests(self, steps: list[tuple[int, Any]]) -> dict[str, NewRequest]:
        return self._older_requests | {request[0]: request for _, kept in steps for request in kept[2]}


def _described(step: int, kept: Any, requests: dict[str, NewRequest]) -> dict[str, object]:
    known = (requests[key] for key in itertools.islice(kept[1], _MOST_DESCRIBED) if key in requests)
    details = {
        scheduler_output.clip(key): {"prompt_tokens": length, "sampling_params": sampling_params.described(params)}
        for key, length, _, params in known
    }
    return {"step": step, **scheduler_output.expand(*kept), "requests": details}


_by_recorder = weakref.WeakKeyDictionary[Recorder, RecentOutputs]()


def of(recorder: Recorder) -> RecentOutputs:
    return _by_recorder.get(recorder) or _by_recorder.setdefault(recorder, RecentOutputs(recorder))
