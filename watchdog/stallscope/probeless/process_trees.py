"""Finds vLLM's processes among those that the kernel shows us."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from stallscope.sources.vitals import unless_gone
from stallscope.vllm import processes

_LAUNCHER = re.compile(r"(?:^|[ /])torchrun |-m torch\.distributed\.(?:run|launch)")
_OUR_OWN = re.compile(r"(?:^|[ /])stallscope (?:run|serve|diagnose|doctor)")


def command(process: psutil.Process) -> str:
    return " ".join(unless_gone(process.cmdline, list[str]())).strip()


def environment(process: psutil.Process) -> dict[str, str]:
    """vLLM's children overwrite theirs with their titles."""
    return unless_gone(process.environ, dict[str, str]())


def root_of(process: psutil.Process) -> psutil.Process:
    if is_actor(process):
        owner = _owner(process)
        return root_of(owner) if owner else process
    for parent in process.parents():
        own, above = command(process), command(parent)
        is_started_by_it = processes.CHILD.search(own) or own == above or _LAUNCHER.search(above)
        if not (is_started_by_it and _is_python(parent)) or re.search(r"(?:^|[ /])stallscope run ", above):
            break
        if is_actor(parent):
            return root_of(parent)
        process = parent
    return process


def members(root: psutil.Process) -> list[psutil.Process]:
    """The processes that may be a front end, an engine or a worker. Ranks started by hand share a rendezvous."""
    roots = [root]
    if (meeting := _rendezvous(root)) is not None:
        roots += (each for each in psutil.process_iter() if _is_python(each) and _rendezvous(each) == meeting)
    found: dict[int, psutil.Process] = {}
    for each in roots:
        with contextlib.suppress(psutil.Error):
            found.update({process.pid: process for process in (each, *each.children(recursive=True))})
    own = list(filter(_may_be_member, found.values()))
    actors = [each for each in psutil.process_iter() if each not in own and is_actor(each)]
    lacks_owner = is_actor(root)
    # Actors are no children of their owner. On a node without that owner, they talk only to each other.
    while joined := connected(actors, [each for each in own if lacks_owner or not _is_worker(each)]):
        actors = [actor for actor in actors if actor not in joined]
        own += joined
        for actor in joined:
            with contextlib.suppress(psutil.Error):
                own += filter(_may_be_member, actor.children())
    return own


def roots() -> Iterator[psutil.Process]:
    """One for each vLLM in our PID namespace."""
    seen: set[int] = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid not in seen and _is_vllm(process):
                root = root_of(process)
                seen.update((root.pid, *(each.pid for each in members(root))))
                yield root


def is_actor(process: psutil.Process) -> bool:
    """A worker or an engine of vLLM's that Ray has started."""
    parent = unless_gone(process.parent, None) if processes.RAY_ACTOR.match(command(process)) else None
    return parent is not None and unless_gone(parent.name, "") == processes.RAY_NODE_MANAGER


def _is_worker(process: psutil.Process) -> bool:
    title = processes.TITLE.match(command(process))
    return title is not None and processes.is_worker(title[1])


def _owner(actor: psutil.Process) -> psutil.Process | None:
    """What drives an actor keeps a connection to it. So may a trainer, which is why vLLM's own processes come first."""
    others = [each for each in psutil.process_iter() if _is_vllm(each) and not _is_worker(each)]
    found = connected([each for each in others if _is_worker(actor) or not is_actor(each)], [actor])
    return max(found, key=lambda each: bool(processes.SERVER.search(command(each))), default=None)


def _may_be_member(process: psutil.Process) -> bool:
    return _is_python(process) and not _is_bystander(command(process))


def _is_bystander(line: str) -> bool:
    return bool(processes.BYSTANDER.search(line) or _OUR_OWN.search(line))


def _is_vllm(process: psutil.Process) -> bool:
    line = command(process)
    if _is_bystander(line) or not _is_python(process):
        return False
    if is_actor(process):
        return True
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


def connected(candidates: Sequence[psutil.Process], others: Sequence[psutil.Process]) -> list[psutil.Process]:
    """The candidates that have a TCP connection to one of the others."""
    theirs = {(remote, local) for other in others for local, remote in _ends(other)} if candidates else set()
    return [candidate for candidate in candidates if not theirs.isdisjoint(_ends(candidate))]


def _ends(process: psutil.Process) -> set[tuple[str, str]]:
    """gRPC gives an IPv4 address the form of an IPv6 one."""
    connections = unless_gone(lambda: process.net_connections("tcp"), ())
    return {(_address(*found.laddr), _address(*found.raddr)) for found in connections if found.laddr and found.raddr}


def _address(host: str = "", port: int = 0) -> str:
    return f"{host.removeprefix('::ffff:')}:{port}"
