"""Steps that are built on first use. A reading holds hundreds, and while all is well nobody looks at them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from stallscope.model.snapshot import Step


class LazySteps(Sequence[Step]):
    def __init__(self, build: Callable[[], Iterable[Step]]) -> None:
        self._build = build

    def __getitem__(self, index: Any) -> Any:
        return self._steps[index]

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Step]:
        """It keeps nothing, so steps that are built from these do not hold them in memory twice."""
        return iter(vars(self).get("_steps") or self._build())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._steps == tuple(other)

    def __hash__(self) -> int:
        return hash(self._steps)

    @cached_property
    def _steps(self) -> tuple[Step, ...]:
        return tuple(self._build())
