"""CUDA graphs, which replay their collectives without running Python: listed at capture, counted at replay."""

from typing import Any

from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import OPERATIONS, threads
from stallscope_probe.recording.stepping import REPLAYS, replaying
from stallscope_probe.wrapping import after, before, wrap


def watch(graphs: Any) -> None:
    def begun(*args: Any, **kwargs: Any) -> None:
        if (recorder := OPERATIONS.recorder) and threads.current.foreground:
            recorder.begin_capture(graphs.is_current_stream_capturing)

    def ending(recorder: Recorder, graph: Any, *args: Any, **kwargs: Any) -> None:
        if threads.current.foreground:
            setattr(graph, REPLAYS, recorder.end_capture())

    wrap(graphs.CUDAGraph, "capture_begin", after(OPERATIONS, begun), required=True)
    wrap(graphs.CUDAGraph, "capture_end", before(OPERATIONS, ending), required=True)
    wrap(graphs.CUDAGraph, "replay", replaying, required=True)
