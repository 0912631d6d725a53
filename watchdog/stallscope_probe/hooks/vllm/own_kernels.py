"""Lists as blind spots the kernels that communicate by themselves, through their peers' memory."""

import sys
from typing import Any

from stallscope_probe.hooks.vllm import releases
from stallscope_probe.journal.codes import Unrecorded
from stallscope_probe.recording import call_sites
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import NOTES, Function
from stallscope_probe.wrapping import wrap

_SEEN_DURING = "so a rank that skips one is found only at its next tracked collective"


def watch_symmetric_memory(module: Any) -> None:
    for name in releases.SYMMETRIC_MEMORY_CALLS:
        wrap(module, name, _noting_the_caller)


def list_in_use(recorder: Recorder, worker: Any) -> None:
    loaded = list(sys.modules)
    for start, attribute in releases.OWN_KERNELS.items():
        if any(name.startswith(start) for name in loaded) and (not attribute or getattr(worker, attribute, None)):
            recorder.blind_spot(Unrecorded.OWN_KERNELS, f"the kernels of {start} are not tracked, {_SEEN_DURING}")


def _noting_the_caller(original: Function) -> Function:
    is_compiling, noted = sys.modules["torch"].compiler.is_dynamo_compiling, set[str]()

    def hooked(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and (recorder := NOTES.recorder) is not None:
            with NOTES.guard():
                _note(recorder, noted)
        return original(*args, **kwargs)

    return hooked


def _note(recorder: Recorder, noted: set[str]) -> None:
    files = (file for _, file, _ in call_sites.stack(sys._getframe()))
    caller = next((file for file in files if "/torch/" not in file and not call_sites.is_own(file)), "torch")
    if caller not in noted and not any(part in caller for part in releases.HOOKED_USERS_OF_PEER_MEMORY):
        noted.add(caller)
        place = "/".join(caller.split("/")[-3:])
        recorder.blind_spot(Unrecorded.OWN_KERNELS, f"the kernels that {place} sets up are not tracked, {_SEEN_DURING}")
