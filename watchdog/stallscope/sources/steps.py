"""Reads a journal's ring of steps. While all is well nobody looks at most of them, so they are decoded on demand."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stallscope.model.snapshot import Step
from stallscope.sources.rings import slots
from stallscope_probe.journal import layout

_KEPT = 256


@dataclass(frozen=True)
class _Batch:
    """What one reading found."""

    first: int
    last: int
    data: bytes

    @cached_property
    def steps(self) -> list[Step]:
        records, real = layout.STEP.iter_unpack(self.data), layout.StepKind.REAL
        return [
            Step(serial, "real" if kind == real else "dummy", tokens, requests, rpc, opened / 1e9, a, b, c, d)
            for serial, kind, tokens, requests, rpc, opened, a, b, c, d, check in records
            if self.first <= serial <= self.last
            and kind ^ a ^ b ^ c ^ d ^ tokens ^ requests ^ serial ^ rpc ^ opened ^ check == layout.CHECK_SALT
        ]


class _Steps(Sequence[Step]):
    def __init__(self, batches: tuple[_Batch, ...] = ()) -> None:
        self.batches = batches

    def __getitem__(self, index: Any) -> Any:
        if index == -1:
            return self._newest(1)[-1]
        if isinstance(index, slice) and (index.start or 0) < 0 and index.stop is index.step is None:
            return self._newest(min(-index.start, _KEPT))
        return self._all[index]

    def __bool__(self) -> bool:
        return bool(self._newest(1))

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Step]:
        return iter(self._all)

    @cached_property
    def _all(self) -> tuple[Step, ...]:
        return self._newest(_KEPT)

    def _newest(self, count: int) -> tuple[Step, ...]:
        """Of a step that two batches hold, the later reading counts."""
        found: list[Step] = []
        for batch in reversed(self.batches):
            found += [step for step in reversed(batch.steps) if not found or step.serial < found[-1].serial]
            if len(found) >= count:
                break
        return tuple(reversed(found[:count]))


class StepRing:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._steps = _Steps()

    def latest(self, serial: int) -> Sequence[Step]:
        batches, oldest = self._steps.batches, max(1, serial - _KEPT + 1)
        # The newest step is rewritten as its passes are counted, so it is read again.
        first = max(oldest, batches[-1].last if batches else 1)
        data = slots(self._fd, layout.STEP, layout.STEPS_OFFSET, layout.STEP_CAPACITY, first, serial)
        if data and not (batches and batches[-1].data.endswith(data)):
            kept = batches[bisect.bisect_left(batches, oldest, key=lambda batch: batch.last) :]
            new = _Batch(first, serial, data)
            if first < serial or not kept or kept[-1].first < first:
                self._steps = _Steps((*kept, new))
            elif new.steps:  # an idle engine rewrites one step for ever
                self._steps = _Steps((*kept[:-1], new))
        return self._steps
