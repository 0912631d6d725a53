"""The GPUs' latest figures, for the metrics. They are sampled on a thread of their own, since NVML may hang."""

import time
from collections.abc import Iterable, Mapping

from stallscope.evidence import nvml
from stallscope.evidence.errors import SourceFailed
from stallscope.model.diagnosis import Gpu

SAMPLE_SECONDS = 5.0


class GpuSampler:
    def __init__(self) -> None:
        self._wanted: frozenset[str] = frozenset()
        self._latest: tuple[float, dict[str, Gpu]] = (0.0, {})

    def sample(self, uuids: Iterable[str]) -> None:
        self._wanted, found = frozenset(uuids), {}
        for uuid in self._wanted:
            try:
                found[uuid] = nvml.read(uuid)
            except SourceFailed:
                continue  # `source_up` shows it; an incident's evidence and `doctor` say why
        self._latest = time.monotonic(), found

    @property
    def latest(self) -> Mapping[str, Gpu]:
        taken, found = self._latest
        return found if time.monotonic() - taken < 3 * SAMPLE_SECONDS else {}

    @property
    def sources_up(self) -> Mapping[str, bool]:
        return {"nvml": self._wanted <= self.latest.keys()} if self._wanted else {}
