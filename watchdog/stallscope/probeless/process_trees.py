"""Finds vLLM's processes among those that the kernel shows us."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from stallscope.vllm import processes

_LAUNCHER = re.compile(r"(?:^|[ /])torchrun |-m torch\.distributed\.(?:run|launch)")
_OUR_OWN = re.compile(r"(?:^|[ /])stallscope (?:run|serve|diagnose|doctor)")


def command(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline()).strip()
    except psutil.Error:
        return ""


def environment(process: psutil.Process) -> dict[str, str]:
    """vLLM's children overwrite theirs with their titles."""
    try:
        return process.environ()
    except psutil.Error:
        return {}


def root_of(process: psutil.Process) -> psutil.Process:
    for parent in process.parents():
        own, above = command(process), command(parent)
        is_started_by_it = processes.CHILD.search(own) or own == above or _LAUNCHER.search(above)
        if not (is_started_by_it and _is_python(parent)) or re.search(r"(?:^|[ /])stallscope run ", above):
            break
        process = parent
    return process


def members(root: psutil.Process) -> list[psutil.Process]:
    """Those that may be a front end, an engine or a worker. Ranks that were started by hand share a rendezvous."""
    roots = [root]
    if (meeting := _rendezvous(root)) is not None:
        roots += (each for each in psutil.process_iter() if _is_python(each) and _rendezvous(each) == meeting)
    found: dict[int, psutil.Process] = {}
    for each in roots:
        with contextlib.suppress(psutil.Error):
            found.update({process.pid: process for process in (each, *each.children(recursive=True))})
    return [each for each in found.values() if _is_python(each) and not _is_bystander(command(each))]


def roots() -> Iterator[psutil.Process]:
    """One for each vLLM in our PID namespace."""
    seen: set[int] = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid not in seen and _is_vllm(process):
                root = root_of(process)
                seen.update((root.pid, *(each.pid for each in members(root))))
                yield root


def _is_bystander(line: str) -> bool:
    return bool(processes.BYSTANDER.search(line) or _OUR_OWN.search(line))


def _is_vllm(process: psutil.Process) -> bool:
    line = command(process)
    if _is_bystander(line) or not _is_python(process):
        return False
    with contextlib.suppress(OSError):  # a script shows it only by the libraries that it has loaded
        maps = Path(f"/proc/{process.pid}/maps")
        return bool(processes.SERVER.search(line)) or processes.LIBRARY in maps.read_text(errors="replace")
    return False


def _is_python(process: psutil.Process) -> bool:
    try:
        return process.exe().rpartition("/")[2].startswith("python")
    except psutil.AccessDenied:
        return bool(processes.CHILD.match(line := command(process)) or re.match(r"\S*python", line))
    except psutil.Error:
        return False


def _rendezvous(process: psutil.Process) -> tuple[str, ...] | None:
    variables = environment(process)
    with contextlib.suppress(KeyError, OSError):
        network = str(Path(f"/proc/{process.pid}/ns/net").readlink())
        return (variables["MASTER_ADDR"], variables["MASTER_PORT"], network) if "RANK" in variables else None
    return None
