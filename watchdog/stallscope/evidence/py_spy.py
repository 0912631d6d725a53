"""Stacks from py-spy. Locals are never taken: they hold prompts."""

import functools
import shutil
import subprocess
import sysconfig

from pydantic import BaseModel, TypeAdapter, ValidationError

from stallscope.evidence.errors import SourceFailed
from stallscope.model.snapshot import Frame

_DEADLINE_SECONDS = 2.0
_NATIVE_DEADLINE_SECONDS = 10.0
_ATTEMPTS = 3


class _Frame(BaseModel):
    name: str
    filename: str
    line: int


class _Thread(BaseModel):
    thread_name: str | None = None
    frames: list[_Frame]


_THREADS = TypeAdapter(list[_Thread])


def main_stack(pid: int, *, native: bool = False) -> tuple[Frame, ...]:
    """Only `native` pauses the process, for up to a second."""
    command = [_program(), "dump", "--json", "--native" if native else "--nonblocking", "--pid", str(pid)]
    deadline = _NATIVE_DEADLINE_SECONDS if native else _DEADLINE_SECONDS
    complaint = ""
    # A process that is not paused may change a frame just as it is read.
    for _ in range(1 if native else _ATTEMPTS):
        try:
            done = subprocess.run(command, capture_output=True, timeout=deadline, check=False, stdin=subprocess.DEVNULL)
            if done.returncode == 0:
                return _main(_THREADS.validate_json(done.stdout))
        except subprocess.TimeoutExpired:
            raise SourceFailed(f"py-spy did not answer within {deadline:.0f} s") from None
        except (OSError, ValidationError) as error:
            raise SourceFailed(f"py-spy did not work ({type(error).__name__}); reinstall it") from error
        complaint = done.stderr.decode(errors="replace").strip().partition("\n")[0][:200]
        if "ermission" in complaint or "not permitted" in complaint:
            raise SourceFailed("py-spy may not read the process; add SYS_PTRACE to the sidecar")
    raise SourceFailed(f"py-spy failed: {complaint}")


def _main(threads: list[_Thread]) -> tuple[Frame, ...]:
    """The thread in a step if there is one, as V0's server and Ray run steps off the main thread."""
    if not threads:
        raise SourceFailed("py-spy found no Python thread")

    def rank(thread: _Thread) -> tuple[bool, bool]:
        in_step = any(frame.filename.endswith("stallscope_probe/hooks/steps.py") for frame in thread.frames)
        return in_step, thread.thread_name == "MainThread"

    # Threads are listed newest first, and a forked process's main thread may have no name.
    return tuple(Frame(frame.name, frame.filename, frame.line) for frame in max(reversed(threads), key=rank).frames)


@functools.cache
def _program() -> str:
    found = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    if found is None:
        raise SourceFailed("py-spy is not installed; run `pip install py-spy`")
    return found
