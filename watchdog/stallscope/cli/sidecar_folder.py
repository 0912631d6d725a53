"""A copy of the sidecar that runs in any Linux image: its interpreter, its libraries, and the C library under them.

vLLM's Python may be of another version, and its C library older, so the copy uses neither.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import stallscope
import stallscope_exporters
import stallscope_probe
from stallscope_probe.autostart import SIDECAR

# --library-path replaces LD_LIBRARY_PATH, which on GKE is the only way to NVIDIA's libraries.
_LAUNCHER = """#!/bin/sh
here=${0%/*}
libraries=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
PYTHONHOME=$here PYTHONPATH=$here/packages PATH=$here/bin:$PATH exec "$here/lib/ld.so" --library-path "$libraries" \\
  "$here/python" -S -B -c 'import sys; sys.path.remove(""); import stallscope.__main__' "$@"
"""
_UNUSED = ("test", "idlelib", "tkinter", "_tkinter*", "ensurepip", "lib2to3", "config-*", "*-packages", "*.opt-?.pyc")
# NVIDIA's library, which comes from the host, links to these, and they must be of one release with the C library.
_PARTS_OF_LIBC = ("libpthread.so.0", "libdl.so.2", "librt.so.1", "libm.so.6", "libutil.so.1")


def write(folder: Path) -> None:
    target = (folder / SIDECAR).parent
    with tempfile.TemporaryDirectory(dir=folder, prefix=".draft-") as scratch:
        draft = Path(scratch, "new")
        _fill(draft)
        for path in (draft, *draft.rglob("*")):  # vLLM may run under another UID, whatever our umask is
            path.chmod(0o755 if path.is_dir() or os.access(path, os.X_OK) else 0o644)
        with contextlib.suppress(FileNotFoundError):
            target.rename(Path(scratch, "old"))
        draft.rename(target)


def _fill(target: Path) -> None:
    library = Path(os.__file__).parent
    unused = shutil.ignore_patterns(*_UNUSED)
    shutil.copytree(library, target / sys.platlibdir / library.name, ignore=unused, ignore_dangling_symlinks=True)
    _copy(Path(sys.executable), target / "python")
    for package in (stallscope, stallscope_exporters, stallscope_probe):
        shutil.copytree(package.__path__[0], target / "packages" / package.__name__)
    for distribution in _dependencies():
        for file in distribution.files or ():
            place = target / "bin" / file.name if file.name == "py-spy" else target / "packages" / file
            if file.name == "py-spy" or ".." not in file.parts:
                _copy(Path(str(file.locate())), place)
    for name, source in _shared_libraries(target):
        _copy(source, target / "lib" / name)
    launcher = target / Path(SIDECAR).name
    launcher.write_text(_LAUNCHER)
    launcher.chmod(0o755)


def _dependencies() -> list[metadata.Distribution]:
    """The installed distributions that stallscope needs, including the extra for buckets."""
    found, wanted = {}, ["stallscope", "obstore"]
    while wanted:
        with contextlib.suppress(metadata.PackageNotFoundError):
            if (distribution := metadata.distribution(wanted.pop())).name not in found:
                found[distribution.name] = distribution
                needs = (requirement for requirement in distribution.requires or () if "extra ==" not in requirement)
                wanted += (re.split(r"[^\w.-]", requirement)[0] for requirement in needs)
    return [distribution for name, distribution in found.items() if name != "stallscope"]


def _shared_libraries(target: Path) -> Iterator[tuple[str, Path]]:
    command = ["ldd", os.path.realpath(sys.executable), *map(str, target.rglob("*.so"))]
    listed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    linked = {name: Path(path) for name, path in re.findall(r"^\t(\S+) => (/.+) \(0x", listed, re.MULTILINE)}
    loader = re.search(r"^\t(/\S+) \(0x", listed, re.MULTILINE)
    if loader is None or "libc.so.6" not in linked:
        raise OSError(0, "this Python does not run on glibc, so use stallscope's image")
    yield "ld.so", Path(loader[1])
    yield from ((name, path) for name, path in linked.items() if not path.is_relative_to(target))
    yield from ((name, linked["libc.so.6"].with_name(name)) for name in _PARTS_OF_LIBC)


def _copy(source: Path, target: Path) -> None:
    if source.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target)
