"""The shared folder: making a journal in it, finding room for it, and telling which journals have a living writer."""

import contextlib
import errno
import os
import shutil

from stallscope_probe.journal import layout

_KEPT_DEAD_JOURNALS = 48
# vLLM's queues are sparse files in /dev/shm, and a page that does not fit there kills it with SIGBUS.
_ROOM_FOR_VLLM = 32 << 20
# Recent releases also refuse to start unless the whole of their largest queue would fit.
_LARGEST_QUEUE = 240 << 20


def configured() -> str:
    return resolved(os.environ.get("STALLSCOPE_DIR") or layout.DEFAULT_FOLDER)


def resolved(path: str) -> str:
    """The probe and the sidecar both read a folder's name through this, so that they mean the same folder."""
    return os.path.abspath(os.path.expanduser(path))


def create(folder: str, name: str) -> int:
    """Returns the descriptor of a new, locked journal. Closing it, or any duplicate, drops the lock."""
    with contextlib.suppress(FileExistsError):
        os.makedirs(folder)
        os.chmod(folder, 0o1777)  # vLLMs under other UIDs share it
    for dead in dead_journals(folder, name)[:-_KEPT_DEAD_JOURNALS]:  # a crash loop with no sidecar would fill the tmpfs
        remove(folder, dead)
    draft = os.path.join(folder, f".{name}")
    fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o400)
    try:
        # Truncating a mapped file kills its writer with SIGBUS, so not even the owner may open it for writing.
        os.fchmod(fd, 0o444)
        os.lockf(fd, os.F_TLOCK, 0)
        os.ftruncate(fd, layout.SIZE)
        for offset, size in layout.FIRST_PARTS:
            allocate(folder, name, fd, offset, size)
        os.pwrite(fd, layout.HEADER.pack(layout.MAGIC, layout.VERSION), 0)
        os.rename(draft, os.path.join(folder, name + layout.SUFFIX))
    except BaseException:
        os.close(fd)
        os.unlink(draft)
        raise
    return fd


def allocate(folder: str, own: str, fd: int, offset: int, size: int) -> None:
    """Gives pages to a part of a journal. Writing to a part that has none could kill the process with SIGBUS."""
    for dead in dead_journals(folder, own) if lacks_room(folder, size) else ():
        remove(folder, dead)
        if not lacks_room(folder, size):
            break
    _leave_room(folder, size)
    os.posix_fallocate(fd, offset, size)


def lacks_room(folder: str, size: int = layout.SIZE, *, for_a_start: bool = True) -> bool:
    """Whether dead journals should give way, so that `size` more bytes fit beside a vLLM that starts or runs."""
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return False
    for_vllm = _ROOM_FOR_VLLM + _LARGEST_QUEUE * (for_a_start and usage.total >= _LARGEST_QUEUE)
    return usage.free < size + for_vllm * _is_in_dev_shm(folder)


def remove(folder: str, name: str) -> None:
    for suffix in layout.SUFFIXES:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, name + suffix))


def dead_journals(folder: str, own: str) -> list[str]:
    """The other journals whose writers have ended, oldest first. Opening our own would drop its lock."""
    dead = []
    with contextlib.suppress(OSError):
        names = (entry.removesuffix(layout.SUFFIX) for entry in os.listdir(folder) if entry.endswith(layout.SUFFIX))
        for name in sorted(names):
            with contextlib.suppress(OSError):  # one that cannot be opened is not known to be dead
                if name != own and not _is_locked(folder, name):
                    dead.append(name)
    return dead


def _is_locked(folder: str, name: str) -> bool:
    fd = os.open(os.path.join(folder, name + layout.SUFFIX), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        os.lockf(fd, os.F_TEST, 0)
    except OSError:
        return True
    finally:
        os.close(fd)
    return False


def _is_in_dev_shm(folder: str) -> bool:
    try:
        return os.stat(folder).st_dev == os.stat("/dev/shm").st_dev
    except OSError:
        return False


def _leave_room(folder: str, size: int = layout.SIZE) -> None:
    if _is_in_dev_shm(folder) and shutil.disk_usage(folder).free < size + _ROOM_FOR_VLLM:
        raise OSError(errno.ENOSPC, "/dev/shm is nearly full, and vLLM needs what is left")
