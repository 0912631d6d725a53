"""The latest figures of the GPUs and their network. They are sampled on a thread of their own, since NVML may hang."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from stallscope.evidence import nvml
from stallscope.evidence.errors import SourceFailed
from stallscope.evidence.rdma import RdmaErrors
from stallscope.model.diagnosis import Gpu
from stallscope.model.snapshot import GpuUse, Process

TURN_SECONDS = 0.5
_SAMPLE_SECONDS = 5.0
_RDMA_SECONDS_IN_A_STALL = 2.0  # no less, since each counter is a command to the adapter's firmware
_Reading = TypeVar("_Reading")


class GpuSampler:
    def __init__(self, rdma: RdmaErrors | None = None) -> None:
        self._rdma, self._rdma_sampled = rdma or RdmaErrors(), -math.inf
        self._wanted: frozenset[str] = frozenset()
        self._latest: tuple[float, dict[str, Gpu]] = (-math.inf, {})
        self._uses: tuple[float, dict[str, GpuUse | None]] = (-math.inf, {})

    def sample(self, processes: Collection[Process]) -> None:
        """Reads all figures every 5 s. While a process stands still, what the rules go by is read more often."""
        wanted = frozenset(process.identity.gpu for process in processes if process.identity.gpu)
        still = {process.identity.gpu for process in processes if process.identity.gpu and process.vitals}
        now = time.monotonic()
        if wanted and now - self._rdma_sampled >= (_RDMA_SECONDS_IN_A_STALL if still else _SAMPLE_SECONDS):
            self._rdma_sampled = now
            self._rdma.sample(now)
        uses = _read_all(nvml.use, still)
        self._uses = time.monotonic(), uses
        if wanted != self._wanted or now - self._latest[0] >= _SAMPLE_SECONDS:
            self._wanted = wanted
            found = _read_all(nvml.read, wanted)
            self._latest = time.monotonic(), found

    def use_of(self, process: Process) -> GpuUse | None:
        taken, uses = self._uses
        return uses.get(process.identity.gpu or "") if time.monotonic() - taken < _SAMPLE_SECONDS else None

    def rdma_errors_since(self, moment: float) -> Mapping[str, int]:
        return self._rdma.rises_since(moment)

    @property
    def latest(self) -> Mapping[str, Gpu]:
        taken, found = self._latest
        return found if time.monotonic() - taken < 3 * _SAMPLE_SECONDS else {}

    @property
    def sources_up(self) -> Mapping[str, bool]:
        return {"nvml": self._wanted <= self.latest.keys()} if self._wanted else {}


def _read_all(read: Callable[[str], _Reading], uuids: Iterable[str]) -> dict[str, _Reading]:
    found = {}
    for uuid in uuids:
        with contextlib.suppress(SourceFailed):  # `source_up` shows it; an incident's evidence and `doctor` say why
            found[uuid] = read(uuid)
    return found
