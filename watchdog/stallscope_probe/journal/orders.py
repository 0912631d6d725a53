"""The orders of STALLSCOPE_ON_HANG=rescue: a file that the sidecar keeps beside a front end's journal."""

import json
import os
import stat
import time
from collections.abc import Sequence
from typing import Final, NamedTuple

from stallscope_probe.journal import layout

LIFE_NS: Final = 3_000_000_000
"""An order expires after this long, so that vLLM behaves as it does without us once the sidecar is gone."""
_MAX_BYTES: Final = 1 << 20

Ring = tuple[str, int, int, int]
"""Where a rank records one group's operations: its journal's name, the lane, and the ring's offset and capacity."""


class Order(NamedTuple):
    drains: bool = False
    """vLLM's own /health gives 503."""
    fails: bool = False
    """Every request ends with an error. The deployment is about to be killed."""
    avoid: Sequence[int] = ()
    """The replicas that get no new requests."""
    leave: Sequence[int] = ()
    """The replicas whose requests are moved, or end with an error."""
    lose: Sequence[int] = ()
    """The replicas that are given up for good, and whose death must not end the server."""
    has_spare: bool = False
    """The server could go on without any one of its replicas."""
    wrong_since: Sequence[tuple[int, int]] = ()
    """Replicas whose ranks have diverged, each with the time from which its tokens cannot be trusted."""
    tp_groups: Sequence[tuple[int, Sequence[Ring]]] = ()
    """The TP groups whose ranks must agree before an answer ends, each with its replica."""


def encode(order: Order, journal: str) -> bytes:
    return json.dumps({"to": journal, "until": time.monotonic_ns() + LIFE_NS, **order._asdict()}).encode()


class OrderFile:
    def __init__(self, folder: str, journal: str) -> None:
        self._path, self._journal = os.path.join(folder, journal + layout.ORDERS_SUFFIX), journal
        self._edition: tuple[int, int] | None = None
        self._order: Order | None = None
        self._until = 0

    def read(self) -> Order | None:
        """The order that holds now, if any. While the file stays the same, this costs one `lstat`."""
        try:
            found = os.lstat(self._path)
            if self._edition != (found.st_ino, found.st_mtime_ns):
                self._edition, self._order = (found.st_ino, found.st_mtime_ns), None
                self._load()
        except (OSError, ValueError, TypeError, KeyError):
            return None
        return self._order if 0 < self._until - time.monotonic_ns() <= LIFE_NS else None

    def _load(self) -> None:
        """Only those may give an order who could also kill this process: its own user, and root."""
        with open(os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            found = os.fstat(file.fileno())
            is_private = stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and not found.st_mode & 0o022
            if is_private and found.st_uid in (0, os.geteuid()):
                given = json.loads(file.read(_MAX_BYTES))
                if given["to"] == self._journal:
                    self._until = int(given["until"])
                    self._order = Order(**{name: given[name] for name in Order._fields if name in given})
