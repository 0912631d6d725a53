"""Gives FlashInfer's tuning a cache file that is never there when it starts. Only rank 0's view of that file counts."""

import sys
from pathlib import Path
from typing import Any

from stallscope_probe.patches.shape import AlreadyFixed, Source
from stallscope_probe.recording.state import Function
from stallscope_probe.wrapping import wrap

_MODULE, _FIND_FILE = "vllm.model_executor.warmup.kernel_warmup", "resolve_flashinfer_autotune_file"


def check_shape(worker: Any) -> None:
    tuning = Source(sys.modules[_MODULE], "flashinfer_autotune")
    if tuning.calls("_all_ranks_have_matching_cache"):
        raise AlreadyFixed("it keeps a file for each rank")
    tuning.expect(tuning.calls(_FIND_FILE) == tuning.calls("broadcast_object") == 1, "does not share rank 0's file")


def apply(worker: Any) -> None:
    def decorate(find_file: Function) -> Function:
        def find_absent_file(*args: Any, **kwargs: Any) -> Path:
            file: Path = find_file(*args, **kwargs).with_suffix(".unread.json")
            file.unlink(missing_ok=True)
            return file

        return find_absent_file

    wrap(sys.modules[_MODULE], _FIND_FILE, decorate, purpose=__name__)
