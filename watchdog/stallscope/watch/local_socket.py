"""Lets `stallscope diagnose` find and ask the sidecars of a journal folder, whatever their ports and tokens.

Each sidecar listens on an abstract Unix socket that is named after the folder. The kernel tells both ends the other's
user, so only root and the sidecar's own user get an answer.
"""

import contextlib
import hashlib
import os
import re
import socket
import struct
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from stallscope.model.diagnosis import DIAGNOSIS, Diagnosis

_TIMEOUT_SECONDS = 3.0


class Answerer:
    def __init__(self, folder: Path, diagnose: Callable[[], Diagnosis | None]) -> None:
        self._diagnose, self._listener = diagnose, socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{_prefix(folder)}{uuid.uuid4().hex}")
        self._listener.listen()

    def answer_next(self) -> None:
        with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
            connection.settimeout(_TIMEOUT_SECONDS)
            if _user_of(connection) in (0, os.geteuid()) and (diagnosis := self._diagnose()):
                connection.sendall(DIAGNOSIS.dump_json(diagnosis))

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def ask_all(folder: Path) -> Iterator[Diagnosis]:
    """Any user can take such a name, so only root, our own user and the owner of the folder are believed."""
    names, trusted = set[str](), {0, os.geteuid()}
    with contextlib.suppress(OSError):
        sockets = Path("/proc/net/unix").read_text(errors="replace")
        names.update(re.findall(f"@({_prefix(folder)}[0-9a-f]+)$", sockets, re.MULTILINE))
        trusted.add(folder.stat().st_uid)
    for name in sorted(names):
        with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT_SECONDS)
            connection.connect(f"\0{name}")
            if _user_of(connection) in trusted:
                with connection.makefile("rb") as answer:
                    yield DIAGNOSIS.validate_json(answer.read())


def _prefix(folder: Path) -> str:
    return f"stallscope-{hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]}-"


def _user_of(connection: socket.socket) -> int:
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(user)
