"""Has both recorders write a few steps into scratch memory, and compares what they wrote. It takes a millisecond."""

import mmap
import time
from typing import Any

from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import StepKind
from stallscope_probe.recording.recorder import Recorder


class _Scratch:
    """As much of a Journal as a recorder needs."""

    is_crowded = False

    def __init__(self) -> None:
        self.memory = mmap.mmap(-1, layout.SIZE)
        self.words = memoryview(self.memory)[: layout.WORDS_SIZE].cast("Q")

    def new_ring(self, wanted: int, *, required: bool) -> tuple[int, int]:
        return layout.RINGS_OFFSET, 3

    def _zero(self, *args: object, **kwargs: object) -> int:
        return 0

    new_lane = generation = add_fact = lend_lane = _zero


def passes(compiled: type[Recorder]) -> bool:
    began = time.monotonic_ns()
    (expected, _), (found, times) = _written_by(Recorder), _written_by(compiled)
    return found == expected and all(began <= each <= time.monotonic_ns() for each in times)


def _written_by(kind: type[Recorder]) -> tuple[list[object], list[int]]:
    """All but the times, and the times."""
    journal: Any = _Scratch()
    recorder = kind(journal)
    recorder.marks_openings, group = True, recorder.new_group("tp", 2, 0, required=True)
    written: list[object] = []
    for step in (StepKind.REAL, StepKind.DUMMY):
        recorder.open_step(step, 7, 1)
        written += [recorder.operation(group, ("all_reduce", "check", None, "SUM", -1), size) for size in (3, 1 << 61)]
    times = [journal.words[layout.PROGRESS]]
    for shape, start in ((layout.OPERATION, layout.RINGS_OFFSET), (layout.STEP, layout.STEPS_OFFSET)):
        for slot in (1, 2):
            *record, check = shape.unpack_from(journal.memory, start + slot * shape.size)
            times.append(record.pop(5))
            written += [record, check ^ times[-1]]
    return [*written, *journal.words[group.word : group.word + 2], journal.words[layout.STEP_SERIAL]], times
