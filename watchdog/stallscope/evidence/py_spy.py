"""Stacks from py-spy. Locals are never taken: they hold prompts."""

import functools
import os
import re
import shutil
import subprocess
import sysconfig
from subprocess import DEVNULL
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError

from stallscope.evidence.errors import SourceFailed
from stallscope.model.diagnosis import NamedStack
from stallscope.model.snapshot import Frame, Stack
from stallscope.vllm.frames import is_in_worker_method

_DEADLINE_SECONDS = 2.0
_NATIVE_DEADLINE_SECONDS = 10.0
_ATTEMPTS = 3
_RAW_FRAME = re.compile(r";([^;]+?) \(([^;]+):(\d+)\)(?=;|$)")


class DumpedFrame(BaseModel):
    """A frame in the JSON of `py-spy dump --json`. The Flight Recorder's frames look the same."""

    name: str
    filename: str
    line: int


class DumpedThread(BaseModel):
    pid: int
    thread_name: str | None = None
    frames: list[DumpedFrame]

    @property
    def is_main(self) -> bool:
        return self.thread_name == "MainThread"


THREADS = TypeAdapter(list[DumpedThread])
"""Newest first."""


def stack_of(frames: list[DumpedFrame]) -> Stack:
    return tuple(Frame(frame.name, frame.filename, frame.line) for frame in frames)


class Dump(NamedTuple):
    main: tuple[Frame, ...]
    threads: tuple[NamedStack, ...]


def main_stack(pid: int, *, native: bool = False) -> tuple[Frame, ...]:
    return dump(pid, native=native).main


def dump(pid: int, *, native: bool = False) -> Dump:
    """Only `native` pauses the process, for up to a second."""
    command = [_program(), "dump", "--json", "--native" if native else "--nonblocking", "--pid", str(pid)]
    deadline = _NATIVE_DEADLINE_SECONDS if native else _DEADLINE_SECONDS
    complaint = ""
    # A process that is not paused may change a frame just as it is read, which gives an error or an empty stack.
    for _ in range(1 if native else _ATTEMPTS):
        try:
            done = _run(command, deadline)
            if done.returncode == 0 and (stack := _main(threads := THREADS.validate_json(done.stdout))):
                return Dump(stack, _grouped(threads))
        except (OSError, ValidationError) as error:
            raise SourceFailed(f"py-spy did not work ({type(error).__name__}); reinstall it") from error
        complaint = _complaint(done.stderr) or "the stack changed each time that it was read"
    raise SourceFailed(f"py-spy failed: {complaint}")


def samples(pid: int, seconds: int, rate: int) -> list[list[tuple[Frame, ...]]]:
    """The threads of each sample, the main one first. Their order in time is lost, but the commonest comes last."""
    command = [_program(), "record", "--nonblocking", "--idle", "--threads", "--full-filenames", "--format=raw"]
    command += [f"--duration={seconds}", f"--rate={rate}", f"--pid={pid}"]
    with open(os.memfd_create("stacks"), "rb") as out:  # the sidecar's file system may be read-only
        command.append(f"--output=/proc/self/fd/{out.fileno()}")
        done = _run(command, seconds + 2 * _DEADLINE_SECONDS, pass_fds=[out.fileno()])
        lines = out.read().decode(errors="replace").splitlines()
    by_thread: dict[str, list[tuple[Frame, ...]]] = {}
    for path, _, count in sorted((line.rpartition(" ") for line in lines), key=lambda each: int(each[2])):
        frames = tuple(Frame(each[1], each[2], int(each[3])) for each in reversed(list(_RAW_FRAME.finditer(path))))
        by_thread.setdefault(path.partition(";")[0], []).extend([frames] * int(count))
    if not by_thread:
        raise SourceFailed(f"py-spy failed: {_complaint(done.stderr)}")
    main, *others = sorted(by_thread, key=lambda name: ("MainThread" not in name, f"({pid})" not in name))
    return [
        [stack, *(by_thread[name][max(position, -len(by_thread[name]))] for name in others)]
        for position, stack in enumerate(by_thread[main], -len(by_thread[main]))
    ]


def _run(command: list[str], seconds: float, **options: Any) -> "subprocess.CompletedProcess[bytes]":
    try:
        return subprocess.run(command, capture_output=True, timeout=seconds, check=False, stdin=DEVNULL, **options)
    except subprocess.TimeoutExpired:
        raise SourceFailed(f"py-spy did not answer within {seconds:.0f} s") from None


def _complaint(stderr: bytes) -> str:
    complaint = stderr.decode(errors="replace").strip().partition("\n")[0][:200]
    if "ermission" in complaint or "not permitted" in complaint:
        raise SourceFailed(
            "py-spy is not allowed to read the process; give the sidecar the capability SYS_PTRACE, or run this as root"
        )
    return complaint


def _grouped(threads: list[DumpedThread]) -> tuple[NamedStack, ...]:
    """Oldest first. Threads with equal stacks go by the name of the oldest."""
    names: dict[tuple[Frame, ...], list[str]] = {}
    for thread in reversed(threads):
        names.setdefault(stack_of(thread.frames), []).append(thread.thread_name or "thread")
    return tuple(NamedStack(group[0], stack, len(group)) for stack, group in names.items())


def _main(threads: list[DumpedThread]) -> tuple[Frame, ...]:
    """The thread in a step if there is one, as V0's server and Ray run steps off the main thread."""
    if not threads:
        raise SourceFailed("py-spy found no Python thread")

    # A forked process's main thread may have no name, and is then the oldest.
    chosen = max(reversed(threads), key=lambda each: (is_in_worker_method(stack_of(each.frames)), each.is_main))
    return stack_of(chosen.frames)


@functools.cache
def _program() -> str:
    found = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    if found is None:
        raise SourceFailed("py-spy is not installed; run `pip install py-spy`")
    return found
