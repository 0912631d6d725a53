"""What NVML says of a GPU, found by UUID, as its PIDs may be of another namespace. Any call here may hang."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from stallscope.evidence.errors import SourceFailed
from stallscope.model.diagnosis import Gpu

_WAIT_SECONDS = 2.0
_MAX_EVENTS = 256
_THROTTLES = {
    "power_cap": 0x4,
    "hardware_slowdown": 0x8,
    "software_thermal": 0x20,
    "hardware_thermal": 0x40,
    "power_brake": 0x80,
}
_NVLINK_ERRORS = (
    pynvml.NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
    pynvml.NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL,
    pynvml.NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL,
    pynvml.NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL,
)

# So that a driver that hangs holds one thread, and not one for each reading.
_turn = threading.Lock()


def read(uuid: str) -> Gpu:
    with _library():
        return _device(uuid).read()


@contextlib.contextmanager
def _library() -> Iterator[None]:
    if not _turn.acquire(timeout=_WAIT_SECONDS):
        raise SourceFailed("NVML hangs in an earlier call, which points to the driver; see `dmesg`")
    try:
        _initialise()
        yield
    except pynvml.NVMLError_LibraryNotFound:
        raise SourceFailed("NVML is not in the sidecar's reach; give it the GPUs' `utility` capability") from None
    except pynvml.NVMLError as error:
        raise SourceFailed(f"NVML failed ({error}); check that the sidecar sees vLLM's GPUs, and see `dmesg`") from None
    finally:
        _turn.release()


@functools.cache
def _initialise() -> None:
    pynvml.nvmlInit()


class _Device:
    def __init__(self, uuid: str) -> None:
        self._uuid, self._handle = uuid, pynvml.nvmlDeviceGetHandleByUUID(uuid)
        self._xids: Counter[str] = Counter()
        self._events = self._optional(self._subscribe)

    def read(self) -> Gpu:
        use, milliwatts = self._optional(pynvml.nvmlDeviceGetUtilizationRates), pynvml.nvmlDeviceGetPowerUsage
        reasons = self._optional(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        power = self._optional(milliwatts)
        uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
        links = self._optional(pynvml.nvmlDeviceGetFieldValues, list(_NVLINK_ERRORS)) or ()
        link_errors = [field.value.ullVal for field in links if field.nvmlReturn == pynvml.NVML_SUCCESS]
        self._count_xids()
        return Gpu(
            uuid=self._uuid,
            utilization=None if use is None else use.gpu / 100,
            memory_activity=None if use is None else use.memory / 100,
            power_watts=None if power is None else power / 1000,
            throttled_by=tuple(name for name, bit in _THROTTLES.items() if reasons & bit),
            uncorrected_ecc_errors=self._optional(pynvml.nvmlDeviceGetTotalEccErrors, *uncorrected),
            nvlink_errors=sum(link_errors) if link_errors else None,
            xids=dict(self._xids),
        )

    def _optional(self, query: Callable[..., Any], *arguments: Any) -> Any:
        """Consumer cards and MIG slices lack some figures."""
        try:
            return query(self._handle, *arguments)
        except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission, pynvml.NVMLError_FunctionNotFound):
            return None

    @staticmethod
    def _subscribe(handle: Any) -> Any:
        events = pynvml.nvmlEventSetCreate()
        pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
        return events

    def _count_xids(self) -> None:
        with contextlib.suppress(pynvml.NVMLError_Timeout):
            for _ in range(0 if self._events is None else _MAX_EVENTS):
                self._xids[str(pynvml.nvmlEventSetWait_v2(self._events, 0).eventData)] += 1


_device = functools.cache(_Device)
