"""Device marks: a counter that the GPU writes into the journal when it gets that far. The host runs ahead of it."""

import ctypes
import mmap
import sys
from typing import Any

from stallscope_probe import setting
from stallscope_probe.journal.codes import Unrecorded
from stallscope_probe.journal.layout import MARKS_FINISHED, MARKS_ISSUED, Phase
from stallscope_probe.recording import compiled
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import DEVICE

_PORTABLE_AND_MAPPED = 3


class NoMarks(Exception):
    """The driver refused."""


def identify(recorder: Recorder) -> None:
    if cuda := _cuda():
        properties = cuda.get_device_properties(cuda.current_device())
        uuid, name = getattr(properties, "uuid", None), getattr(properties, "name", None)
        recorder.journal.add_fact("identity", gpu=f"GPU-{uuid}" if uuid else "unknown", gpu_name=name)


def set_up_marks(recorder: Recorder) -> None:
    """On the thread that runs the steps, whose CUDA context is current."""
    if not (cuda := _cuda()) or "mark_device" in vars(recorder):
        return
    if setting("DEVICE_MARKS") == "off":
        cause = "STALLSCOPE_PROBE=observe" if setting("PROBE") == "observe" else "STALLSCOPE_DEVICE_MARKS=off"
        recorder.blind_spot(
            Unrecorded.DEVICE_MARKS_OFF, f"has {cause}, so stallscope cannot tell a stuck GPU from a stuck rank"
        )
    else:
        vars(recorder)["mark_device"] = _Marks(recorder, cuda).fastest().queue


def _cuda() -> Any:
    """torch.cuda if it is initialised already. The probe must never be the one to initialise it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


class _Marks:
    def __init__(self, recorder: Recorder, cuda: Any) -> None:
        try:
            driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise NoMarks("libcuda.so.1 cannot be loaded") from None
        page = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(recorder.journal.memory)))
        if code := driver.cuMemHostRegister_v2(page, ctypes.c_size_t(mmap.PAGESIZE), _PORTABLE_AND_MAPPED):
            raise NoMarks(f"CUDA refused the journal with code {code}; STALLSCOPE_DIR must be on a tmpfs")
        mapped = ctypes.c_uint64()
        if code := driver.cuMemHostGetDevicePointer_v2(ctypes.byref(mapped), page, 0):
            raise NoMarks(f"CUDA did not map the journal (code {code})")
        self._write = driver.cuStreamWriteValue64_v2
        self._write.argtypes = (ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_uint)
        self._target = mapped.value + 8 * MARKS_FINISHED
        self._recorder, self._device = recorder, cuda.current_device()
        self._is_capturing = cuda.is_current_stream_capturing
        self._current_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream
        self._stream = None

    def fastest(self) -> Any:
        """Its compiled twin, if the recorder is one."""
        twins = compiled.hot_path().twins
        if twins is None or not isinstance(self._recorder, twins.CompiledRecorder):
            return self
        fields = {
            name: vars(self)[f"_{name}"] for name in ("recorder", "target", "device", "is_capturing", "current_stream")
        }
        return twins.Marks(write=ctypes.cast(self._write, ctypes.c_void_p).value, refusal=NoMarks, **fields)

    def queue(self) -> None:
        try:
            if self._recorder.phase != Phase.SERVING or self._is_capturing():
                return
            words, stream = self._recorder.words, self._current_stream(self._device)
            issued = words[MARKS_ISSUED]
            if stream != self._stream and words[MARKS_FINISHED] != issued:
                return  # marks on two streams could land out of order, and an idle GPU would look stuck
            self._stream = stream
            if code := self._write(stream, self._target, issued + 1, 0):
                raise NoMarks(f"CUDA refused a GPU progress mark with code {code}")
            words[MARKS_ISSUED] = issued + 1
        except Exception as error:
            DEVICE.fail(error)
