"""CUDA graphs, which replay their collectives without running Python: listed at capture, counted at replay."""

from typing import Any

from stallscope_probe.recording.state import OPERATIONS, Function, threads
from stallscope_probe.recording.stepping import REPLAYS, replaying
from stallscope_probe.wrapping import after, wrap


def watch(graphs: Any) -> None:
    def begun(*args: Any, **kwargs: Any) -> None:
        if (recorder := OPERATIONS.recorder) and threads.current.foreground:
            recorder.begin_capture(graphs.is_current_stream_capturing)

    wrap(graphs.CUDAGraph, "capture_begin", after(OPERATIONS, begun), required=True)
    wrap(graphs.CUDAGraph, "capture_end", _capture_end, required=True)
    wrap(graphs.CUDAGraph, "replay", replaying, required=True)


def _capture_end(original: Function) -> Function:
    def hooked(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if (recorder := OPERATIONS.recorder) and threads.current.foreground:
            with OPERATIONS.guard():
                setattr(graph, REPLAYS, recorder.end_capture())
        return original(graph, *args, **kwargs)

    return hooked
