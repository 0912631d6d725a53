"""The latest figures of the GPUs and their network. They are sampled on a thread of their own, since NVML may hang."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from stallscope.evidence import nvml
from stallscope.evidence.errors import SourceFailed
from stallscope.model.diagnosis import Gpu
from stallscope.model.snapshot import GpuUse, Process

TURN_SECONDS = 0.5
_SAMPLE_SECONDS = 5.0
_RDMA_SECONDS_IN_A_STALL = 2.0  # no less, since each counter is a command to the adapter's firmware
_Reading = TypeVar("_Reading")


_DEVICES = Path("/sys/class/infiniband")
_KEPT_READINGS = 256
# Counters of lost, damaged or resent packets. Those of congestion and flow control also rise in a healthy network.
_ERRORS = {
    "counters": (
        *("link_downed", "link_error_recovery", "symbol_error", "local_link_integrity_errors"),
        *("port_rcv_errors", "port_rcv_remote_physical_errors", "port_xmit_discards"),
    ),
    "hw_counters": (
        *("local_ack_timeout_err", "packet_seq_err", "out_of_sequence", "implied_nak_seq_err"),  # mlx5
        *("req_transport_retries_exceeded", "req_cqe_error", "resp_cqe_error"),
        *("rx_drops", "retrans_timeout_events", "unresponsive_remote_events", "impaired_remote_conn_events"),  # EFA
    ),
}


class RdmaErrors:
    """One thread calls `sample`, which may block on a NIC's firmware. Any thread may call `rises_since`."""

    def __init__(self, devices: Path = _DEVICES) -> None:
        self._devices = devices
        self._readings: deque[tuple[float, dict[str, int]]] = deque(maxlen=_KEPT_READINGS)

    def sample(self, now: float) -> None:
        counts = {}
        for port in sorted(self._devices.glob("*/ports/*")):
            for folder, names in _ERRORS.items():
                for name in names:
                    with contextlib.suppress(OSError, ValueError):  # a virtual function has "N/A (no PMA)" in some
                        counts[f"{port.parents[1].name}:{port.name} {name}"] = int((port / folder / name).read_text())
        if not self._readings or counts != self._readings[-1][1]:
            self._readings.append((now, counts))

    def rises_since(self, moment: float) -> dict[str, int]:
        """By how much each counter has risen since the last reading before that moment, as `mlx5_0:1 link_downed`."""
        if not (readings := self._readings.copy()):
            return {}
        before = next((counts for taken, counts in reversed(readings) if taken <= moment), readings[0][1])
        return {
            name: count - before[name] for name, count in readings[-1][1].items() if count > before.get(name, count)
        }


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
