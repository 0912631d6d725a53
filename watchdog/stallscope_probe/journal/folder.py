"""The shared folder: making a journal in it, and telling which of its journals have a living writer."""

import contextlib
import errno
import os
import shutil

from stallscope_probe.journal import layout

_KEPT_DEAD_JOURNALS = 48
# vLLM's queues are sparse files in /dev/shm, and a page that does not fit there kills it with SIGBUS.
_ROOM_FOR_VLLM = 32 << 20


def configured() -> str:
    return os.path.abspath(os.environ.get("STALLSCOPE_DIR") or layout.DEFAULT_FOLDER)


def create(folder: str, name: str) -> int:
    """Returns the descriptor of a new, locked journal. Closing it, or any duplicate, drops the lock."""
    with contextlib.suppress(FileExistsError):
        os.makedirs(folder)
        os.chmod(folder, 0o1777)  # vLLMs under other UIDs share it
    _sweep(folder)
    _leave_room(folder)
    draft = os.path.join(folder, f".{name}")
    fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
    try:
        os.fchmod(fd, 0o644)
        os.lockf(fd, os.F_TLOCK, 0)
        os.posix_fallocate(fd, 0, layout.SIZE)
        os.pwrite(fd, layout.HEADER.pack(layout.MAGIC, layout.VERSION), 0)
        os.rename(draft, os.path.join(folder, name + layout.SUFFIX))
    except BaseException:
        os.close(fd)
        os.unlink(draft)
        raise
    return fd


def roll_call(folder: str, own: str) -> list[str] | None:
    """The other journals whose writers live, or None when the folder is gone."""
    try:
        return [name for name in _names(folder) if name != own and _is_locked(folder, name)]
    except OSError:
        return None


def _names(folder: str) -> list[str]:
    return sorted(entry.removesuffix(layout.SUFFIX) for entry in os.listdir(folder) if entry.endswith(layout.SUFFIX))


def _is_locked(folder: str, name: str) -> bool:
    try:
        fd = os.open(os.path.join(folder, name + layout.SUFFIX), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:
        return False
    try:
        os.lockf(fd, os.F_TEST, 0)
    except OSError:
        return True
    finally:
        os.close(fd)
    return False


def _sweep(folder: str) -> None:
    """Without a sidecar to clean up, a crash loop would fill the tmpfs. Names sort by age."""
    dead = [name for name in _names(folder) if not _is_locked(folder, name)]
    for name in dead[:-_KEPT_DEAD_JOURNALS]:
        for suffix in (layout.SUFFIX, layout.STOP_SUFFIX):
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(folder, name + suffix))


def _leave_room(folder: str) -> None:
    shared = os.path.isdir("/dev/shm") and os.stat(folder).st_dev == os.stat("/dev/shm").st_dev
    if shared and shutil.disk_usage(folder).free < layout.SIZE + _ROOM_FOR_VLLM:
        raise OSError(errno.ENOSPC, "/dev/shm is nearly full, and vLLM needs what is left")
