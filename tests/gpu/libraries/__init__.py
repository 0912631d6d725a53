"""Stand-ins for NVIDIA's libraries."""

import subprocess
from pathlib import Path

from tests.support.processes import require


def build(folder):
    """Returns the variables with which a process finds them."""
    require("cc")
    for source in Path(__file__).parent.glob("*.c"):
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / f"{source.stem}.so.1"], check=True)
    return {
        "LD_LIBRARY_PATH": str(folder),
        "VLLM_NCCL_SO_PATH": str(folder / "libnccl.so.1"),
        "NVML_STAND_IN_FOLDER": str(folder),
    }
