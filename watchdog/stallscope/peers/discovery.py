"""Finds the peers, and keeps a view of each up to date on a thread of its own, so that none waits for another."""

import random
import socket
import threading
import time
from collections.abc import Sequence

from stallscope.model.blind_spots import BlindSpot, Unseen
from stallscope.peers.client import Address, PeerClient

DEFAULT_PORT = 9828
CALM_SECONDS = 5.0
_RESOLVE_SECONDS = 5.0


def calm_seconds(peers: int) -> float:
    """How often a peer that is no neighbour is read while nothing is amiss: three of them a second at the most."""
    return max(CALM_SECONDS, peers / 3)


def parse(peers: str) -> list[Address]:
    addresses = []
    for entry in filter(None, (part.strip() for part in peers.split(","))):
        has_port = "]:" in entry or entry.count(":") == 1
        host, _, port = entry.rpartition(":") if has_port else (entry, "", str(DEFAULT_PORT))
        if not host or "/" in entry or not port.isdecimal() or not 0 < int(port) < 1 << 16:
            raise ValueError(f"{entry!r} is not HOST:PORT, such as node2:{DEFAULT_PORT}")
        addresses.append(Address(host.strip("[]"), int(port)))
    return addresses


def resolve(name: Address) -> set[Address]:
    """A host with both kinds of address is one peer, and a sidecar listens on IPv4 unless told otherwise."""
    found = socket.getaddrinfo(*name, type=socket.SOCK_STREAM)
    chosen = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return {Address(str(entry[4][0]), name.port) for entry in chosen}


class PeerPoller:
    def __init__(self, client: PeerClient) -> None:
        self.client = client
        self.has_left = False
        self._period = CALM_SECONDS
        self._hurry = threading.Event()
        threading.Thread(target=self._run, name="peer", daemon=True).start()

    def follow_every(self, seconds: float) -> None:
        sooner, self._period = seconds < self._period, seconds
        if sooner:
            self._hurry.set()

    def _run(self) -> None:
        while not self.has_left:
            self.client.refresh()
            self._hurry.wait(self._period * random.uniform(0.8, 1))  # so that the peers' turns do not bunch
            self._hurry.clear()
        self.client.close()


class PeerDiscovery:
    def __init__(self, names: Sequence[Address], token: str | None) -> None:
        self.pollers: dict[Address, PeerPoller] = {}
        self.problems: tuple[BlindSpot, ...] = ()
        self._addresses: dict[Address, set[Address]] = {name: set() for name in names}
        self._token, self.is_configured = token, bool(names)
        self._resolved_at = -_RESOLVE_SECONDS

    def update(self) -> None:
        """Resolves the peers' names, which may block. A name that stops resolving keeps its last addresses."""
        if time.monotonic() - self._resolved_at < _RESOLVE_SECONDS:
            return
        problems = []
        for name in self._addresses:
            try:
                self._addresses[name] = resolve(name)
            except (OSError, UnicodeError):
                problems.append(
                    Unseen.PEER_UNAVAILABLE.says(f"The peer name {name.host!r} does not resolve. Check --peers.")
                )
        wanted, known = set[Address]().union(*self._addresses.values()), self.pollers
        self.pollers = {
            address: known.get(address) or PeerPoller(PeerClient(address, self._token)) for address in sorted(wanted)
        }
        for address in known.keys() - wanted:
            known[address].has_left = True
        self.problems, self._resolved_at = tuple(problems), time.monotonic()

    def close(self) -> None:
        for poller in self.pollers.values():
            poller.has_left = True
