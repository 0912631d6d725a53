"""The error counters of this node's RDMA ports, which tell a network that loses packets from a stuck kernel."""

import contextlib
from collections import deque
from pathlib import Path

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
