"""The scheduler output of the step at fault."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stallscope.model.snapshot import Process

# The probe's helper thread writes the output once a step has overstayed, which takes up to 0.65 s.
_PATIENCE_SECONDS = 1.2

EMPTY_STEP = 0
"""In place of a step's serial, which a step with no tokens does not get."""

Outputs = Callable[[], Sequence[Mapping[str, Any]]]


def of(process: Process, serial: int | None, outputs: Outputs, *, patient: bool) -> Mapping[str, Any] | None:
    """The full output if the probe has written it, and otherwise the counts that every step has."""
    if serial == EMPTY_STEP or (process.empty_steps and not process.steps):
        return {"step": None, "kind": "empty", "total_num_scheduled_tokens": 0, "num_requests": 0}
    step = process.step(serial) if serial else None
    step = step or (process.steps[-1] if process.steps else None)
    if step is None and not (process.is_engine and process.backlog.schedules):
        return None
    if step is not None and step.kind == "dummy":
        return {"step": step.serial, "kind": "dummy", "total_num_scheduled_tokens": 0, "num_requests": 0}

    deadline = time.monotonic() + (_PATIENCE_SECONDS if patient and process.alive else 0)
    while True:
        written = [output for output in outputs() if step is None or output.get("step") == step.serial]
        is_late = time.monotonic() >= deadline
        # An engine's outputs carry no step, so only time tells that they are the latest.
        if written and (step is not None or is_late):
            return {**written[-1], "step": step.serial if step else None, "kind": "real"}
        if is_late:
            break
        time.sleep(0.05)
    if step is None:
        return None
    return {
        "step": step.serial,
        "kind": "real",
        "total_num_scheduled_tokens": step.tokens,
        "num_requests": step.requests,
    }
