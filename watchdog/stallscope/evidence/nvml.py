"""What NVML says of a GPU, found by UUID, as its PIDs may be of another namespace. Any call here may hang."""

import contextlib
import functools
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pynvml

from stallscope.evidence.errors import SourceFailed
from stallscope.model.diagnosis import Gpu
from stallscope.model.snapshot import GpuUse

_WAIT_SECONDS = 2.0
_MAX_EVENTS = 256
_THROTTLES = {
    "power_cap": 0x4,
    "hardware_slowdown": 0x8,
    "software_thermal": 0x20,
    "hardware_thermal": 0x40,
    "power_brake": 0x80,
}
# Each generation counts NVLink errors in other fields. Hopper answers for the old totals too, but always with zero.
_NVLINK_TOTALS = (
    pynvml.NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
    pynvml.NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL,
    pynvml.NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL,
    pynvml.NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL,
)
_PER_LINK_ON_HOPPER = (
    pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_CRC,
    pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY,
    pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
)
_PER_LINK_FROM_BLACKWELL = (
    pynvml.NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS,
    pynvml.NVML_FI_DEV_NVLINK_COUNT_XMIT_DISCARDS,
    pynvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS,
)

# So that a driver that hangs holds one thread, and not one for each reading.
_turn = threading.Lock()


def read(uuid: str) -> Gpu:
    with _library():
        return _device(uuid).read()


def use(uuid: str) -> GpuUse | None:
    """Whether the GPU computes, in one quick call. None for a card that does not report it, such as a MIG slice."""
    with _library():
        return _device(uuid).use()


@contextlib.contextmanager
def _library() -> Iterator[None]:
    if not _turn.acquire(timeout=_WAIT_SECONDS):
        raise SourceFailed("an earlier call to NVML has not returned, which suggests a driver fault; see `dmesg`")
    try:
        _initialise()
        yield
    except pynvml.NVMLError_LibraryNotFound:
        raise SourceFailed(
            "the sidecar cannot load NVML; give its container the NVIDIA driver capability `utility`"
        ) from None
    except pynvml.NVMLError_GpuIsLost:  # while it looks a GPU up, NVML says this if any GPU of the node is lost
        raise SourceFailed("a GPU of this node has fallen off the bus; `dmesg` names it, with Xid 79") from None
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
        self._failures: list[pynvml.NVMLError] = []
        self._xids: Counter[str] = Counter()
        self._events = self._ask(self._subscribe)

    def use(self) -> GpuUse | None:
        self._failures.clear()
        if (rates := self._ask(pynvml.nvmlDeviceGetUtilizationRates)) is None:
            return None
        return GpuUse.WORKING if rates.memory else GpuUse.SPINNING if rates.gpu else GpuUse.IDLE

    def read(self) -> Gpu:
        """A broken GPU fails most queries, and its Xids then matter most. So no query's failure loses the others."""
        self._failures.clear()
        self._count_xids()
        rates = self._ask(pynvml.nvmlDeviceGetUtilizationRates)
        milliwatts = self._ask(pynvml.nvmlDeviceGetPowerUsage)
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
        uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
        gpu = Gpu(
            uuid=self._uuid,
            utilization=None if rates is None else rates.gpu / 100,
            memory_activity=None if rates is None else rates.memory / 100,
            power_watts=None if milliwatts is None else milliwatts / 1000,
            throttled_by=tuple(name for name, bit in _THROTTLES.items() if reasons & bit),
            uncorrected_ecc_errors=self._ask(pynvml.nvmlDeviceGetTotalEccErrors, *uncorrected),
            nvlink_errors=self._nvlink_errors(),
            xids=dict(self._xids),
            lost=any(isinstance(failure, pynvml.NVMLError_GpuIsLost) for failure in self._failures),
        )
        if self._failures and gpu == Gpu(uuid=self._uuid):
            raise self._failures[0]
        return gpu

    def _ask(self, query: Callable[..., Any], *arguments: Any) -> Any:
        """The query's answer, or None. Consumer cards and MIG slices lack some figures, which is no failure."""
        try:
            return query(self._handle, *arguments)
        except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission, pynvml.NVMLError_FunctionNotFound):
            return None
        except pynvml.NVMLError as failure:
            self._failures.append(failure)
            return None

    def _nvlink_errors(self) -> int | None:
        """A card may count one error in the fields of two generations, so the largest sum is taken."""
        links = range(sum(value.uiVal for value in self._fields([pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT])))
        generations = (
            self._fields(_NVLINK_TOTALS),
            self._fields(list(itertools.product(_PER_LINK_ON_HOPPER, links))),
            self._fields(list(itertools.product(_PER_LINK_FROM_BLACKWELL, links))),
        )
        return max((sum(value.ullVal for value in values) for values in generations if values), default=None)

    def _fields(self, ids: Sequence[int | tuple[int, int]]) -> list[Any]:
        """The values of those fields that the card has. A pair is a field and a link."""
        fields = ids and self._ask(pynvml.nvmlDeviceGetFieldValues, ids)
        return [field.value for field in fields or () if field.nvmlReturn == pynvml.NVML_SUCCESS]

    @staticmethod
    def _subscribe(handle: Any) -> Any:
        events = pynvml.nvmlEventSetCreate()
        pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
        return events

    def _count_xids(self) -> None:
        # The wait times out when no event is left, and may fail instead once any GPU of the node is lost.
        with contextlib.suppress(pynvml.NVMLError):
            for _ in range(0 if self._events is None else _MAX_EVENTS):
                self._xids[str(pynvml.nvmlEventSetWait_v2(self._events, 0).eventData)] += 1


_device = functools.cache(_Device)
