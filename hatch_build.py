"""Compiles the probe's hot path into the wheel. Where that fails, the wheel is pure Python, and works as well.

STALLSCOPE_COMPILERS lists further compilers, such as aarch64-linux-gnu-gcc, whose builds the wheel is to carry too.
"""

import os
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path(__file__).parent / "watchdog/stallscope_probe/recording/compiled"


def build(compiler: str, folder: Path, *flags: str) -> Path:
    """The file is named after the machine that it is for, so that one folder can hold several."""
    command = shlex.split(compiler)
    machine = subprocess.check_output([*command, "-dumpmachine"], text=True).partition("-")[0]
    target = folder / f"hot_path.{machine.replace('powerpc', 'ppc')}.abi3.so"
    command += [
        "-shared",
        "-fPIC",
        "-O2",
        "-fno-plt",
        "-fvisibility=hidden",
        "-Wall",
        f"-I{sysconfig.get_path('include')}",
    ]
    subprocess.run([*command, *flags, *sorted(SOURCES.glob("*.c")), "-o", target], check=True)
    return target


class CompileHotPath(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        folder = SOURCES if version == "editable" else Path(self._scratch.name)
        built = [build(compiler, folder) for compiler in os.environ.get("STALLSCOPE_COMPILERS", "").split()]
        try:
            built.append(build(os.environ.get("CC") or "cc", folder))
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The probe's hot path stays in Python, which is slower: {error}")
        if built and version != "editable":
            package = SOURCES.relative_to(SOURCES.parents[2])
            build_data["force_include"].update({str(file): str(package / file.name) for file in built})
            build_data["tag"] = f"cp310-abi3-{sysconfig.get_platform().replace('-', '_')}"
            build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
