"""CUDA graphs, which replay their collectives without running Python: listed at capture, counted at replay."""

from typing import Any

from stallscope_probe.recording.state import DEVICE, OPERATIONS, Function, threads
from stallscope_probe.wrapping import after, wrap

_REPLAYS = "_stallscope_replays"


def watch(graphs: Any) -> None:
    def begun(*args: Any, **kwargs: Any) -> None:
        if (recorder := OPERATIONS.recorder) and threads.current.foreground:
            recorder.begin_capture(graphs.is_current_stream_capturing)

    wrap(graphs.CUDAGraph, "capture_begin", after(OPERATIONS, begun), required=True)
    wrap(graphs.CUDAGraph, "capture_end", _capture_end, required=True)
    wrap(graphs.CUDAGraph, "replay", _replay, required=True)


def _capture_end(original: Function) -> Function:
    def hooked(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if (recorder := OPERATIONS.recorder) and threads.current.foreground:
            with OPERATIONS.guard():
                setattr(graph, _REPLAYS, recorder.end_capture())
        return original(graph, *args, **kwargs)

    return hooked


def _replay(original: Function) -> Function:
    def hooked(graph: Any, *args: Any, **kwargs: Any) -> Any:
        # The launch goes first, so that the GPU is at work while we write. Unlike gloo, it aborts no process.
        result = original(graph, *args, **kwargs)
        recorder, thread = OPERATIONS.recorder, threads.current
        if recorder is not None and not thread.in_operation:
            try:
                for replay in getattr(graph, _REPLAYS, ()):
                    recorder.replay(replay, foreground=thread.foreground)
            except Exception as error:
                OPERATIONS.fail(error)
        # A forward pass may be a hundred small graphs, and gets one mark at its end.
        if (recorder := DEVICE.recorder) is not None and thread.foreground and not thread.in_forward_pass:
            recorder.mark_device()
        return result

    return hooked
