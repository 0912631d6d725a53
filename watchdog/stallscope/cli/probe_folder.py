"""The folder that carries the probe onto another Python's PYTHONPATH."""

import os
import shutil
import sys
from pathlib import Path

import stallscope_probe

# Under the name of the full distribution, so that a Python that has both loads the plugin once.
_METADATA = "Metadata-Version: 2.1\nName: stallscope\nVersion: {version}\n"
_ENTRY_POINTS = "[vllm.general_plugins]\nstallscope = stallscope_probe:register\n"
_COMPILED = "*.abi3.so"
# Only stallscope's image has this folder. It holds what docker/preload.c describes.
_PRELOAD = Path(sys.prefix, "share", "stallscope-probe")


def write(folder: Path) -> None:
    """File by file and atomically, since a vLLM may be importing from an earlier copy."""
    source = Path(stallscope_probe.__file__).parent
    info = f"stallscope-{stallscope_probe.__version__}.dist-info"
    code = (*source.rglob("*.py"), *source.rglob(_COMPILED))
    files = {Path(source.name, file.relative_to(source)): file.read_bytes() for file in code}
    files[Path(info, "METADATA")] = _METADATA.format(version=stallscope_probe.__version__).encode()
    files[Path(info, "entry_points.txt")] = _ENTRY_POINTS.encode()
    files |= {Path(file.name): file.read_bytes() for file in _PRELOAD.glob("*")}
    for earlier in (folder / source.name).rglob(_COMPILED):
        if earlier.relative_to(folder) not in files:
            earlier.unlink(missing_ok=True)
    for name, content in files.items():
        target = folder / name
        _make_readable_folder(target.parent)
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        draft.write_bytes(content)
        draft.chmod(0o644)
        draft.replace(target)
    for other in folder.glob("stallscope-*.dist-info"):
        if other.name != info and not (other / "RECORD").exists():  # pip's own installations have a RECORD
            shutil.rmtree(other)


def _make_readable_folder(folder: Path) -> None:
    """vLLM may run under another UID, whatever our umask is."""
    if not folder.is_dir():
        _make_readable_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
