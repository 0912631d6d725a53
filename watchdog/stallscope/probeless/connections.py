"""Which processes talk to each other, from the kernel's table of TCP connections."""

from collections.abc import Sequence

import psutil


def connected(candidates: Sequence[psutil.Process], others: Sequence[psutil.Process]) -> list[psutil.Process]:
    """The candidates that have a connection to one of the others."""
    theirs = {(remote, local) for other in others for local, remote in _ends(other)} if candidates else set()
    return [candidate for candidate in candidates if not theirs.isdisjoint(_ends(candidate))]


def _ends(process: psutil.Process) -> set[tuple[str, str]]:
    """gRPC gives an IPv4 address the form of an IPv6 one."""
    try:
        found = [each for each in process.net_connections("tcp") if each.laddr and each.raddr]
    except psutil.Error:
        return set()
    return {(_address(*each.laddr), _address(*each.raddr)) for each in found}


def _address(host: str = "", port: int = 0) -> str:
    return f"{host.removeprefix('::ffff:')}:{port}"
