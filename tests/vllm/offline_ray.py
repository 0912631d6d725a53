"""A private Ray that calls nobody. A stock one asks the clouds' metadata addresses, even with its statistics off."""

import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.processes import Job, free_port, until
from tests.vllm import environments

# Read a new version's source for further calls before changing this.
VERSION = "2.61.0"
# By module: the function that would call out, and what it returns in its place.
SILENCED = (
    ("_common/usage/usage_lib.py", "get_cloud_from_metadata_requests", '"unknown"'),
    ("_common/usage/usage_lib.py", "UsageReportClient.report_usage_data", "None"),
    ("_private/accelerators/tpu.py", "_get_tpu_metadata", "None"),
    ("_common/network_utils.py", "node_ip_address_from_perspective", '"127.0.0.1"'),
)
FOLDER = environments.CACHE / f"ray-{VERSION}"

ON_LOOPBACK = pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"], reason="Ray runs only under scripts/on-loopback"
)


def build():
    if not environments.is_stale(FOLDER, Path(__file__)):
        return
    install = [Path(sys.executable).with_name("uv"), "pip", "install", "--no-deps", "--target", FOLDER]
    install += ["--python", environments.folder(environments.CURRENT)]
    # Copies, since an edit to a link would reach uv's cache.
    subprocess.run([*install, "--link-mode", "copy", f"ray=={VERSION}", "msgpack<2"], check=True)
    for module, function, result in SILENCED:
        file = FOLDER / "ray" / module
        source = file.read_text()
        assert function.rpartition(".")[2] in source
        file.write_text(f"{source}\n{function} = lambda *args, **kwargs: {result}\n")
    environments.stamp(FOLDER, Path(__file__))


def variables(scratch):
    """To add to vLLM's environment. `scratch` needs a short path, since Ray's sockets go there."""
    assert not ON_LOOPBACK.args[0]
    assert FOLDER.joinpath("built-from").exists(), "run: python -m tests.vllm.offline_ray"
    return {
        "PYTHONPATH": f"{FOLDER}:{environments.HERE / 'plugins'}",
        "RAY_TMPDIR": str(scratch),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_DEDUP_LOGS": "0",
        "RAY_AUTH_MODE": "disabled",
        "RAY_OVERRIDE_RESOURCES": '{"GPU":2,"CPU":4}',
        "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": "200000000",
        "CUDA_VISIBLE_DEVICES": "0,1",
    }


class Cluster(Job):
    """One node, started before any vLLM. `variables` lead a driver to it."""

    def __init__(self, folder, probe=None, release=environments.CURRENT, more=None):
        folder.mkdir(parents=True, exist_ok=True)
        self._scratch, port = tempfile.TemporaryDirectory(ignore_cleanup_errors=True), free_port()
        own = variables(self._scratch.name)
        self.variables = {**own, "RAY_ADDRESS": f"127.0.0.1:{port}"}
        env = {**environments.variables(release), **own, "FAULT_FOLDER": str(folder)}
        env |= {name: str(value) for name, value in (more or {}).items()}
        env["PYTHONPATH"] += f":{probe}" if probe else ""
        command = ["python", FOLDER / "bin" / "ray", "start", "--head", "--block", "--port", port]
        command += ["--node-ip-address", "127.0.0.1", "--include-dashboard", "false", "--disable-usage-stats"]
        super().__init__(command, folder / "ray.log", env)
        try:
            until(lambda: "Ray runtime started" in self.log, 90, lambda: self.log)
        except BaseException:
            self.kill()
            raise

    def kill(self):
        super().kill()
        self._scratch.cleanup()


if __name__ == "__main__":
    build()
