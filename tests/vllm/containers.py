"""The Compose layout, rebuilt from namespaces."""

import os
import shlex
from pathlib import Path

from tests.support.namespaces import Namespace
from tests.support.processes import Job, Sidecar, stallscope
from tests.vllm import environments
from tests.vllm.servers import Client

SIDECAR_CAPABILITIES = ["setpriv", "--no-new-privs", "--inh-caps=-all", "--bounding-set=-all,+sys_ptrace"]
STOCK_USER = ["setpriv", "--reuid=2000", "--regid=0", "--clear-groups", "--inh-caps=-all", "--bounding-set=-all"]


def start_sidecar(stack, folder, **settings):
    """Returns the PID namespace that its own process owns, and a sidecar in it."""
    (folder / "journals").mkdir()
    pids = stack.enter_context(Namespace(folder / "pids.log", "--pid", "--mount", "--mount-proc"))
    pids.run(f"mount -t tmpfs -o mode=1777 none {folder / 'journals'}")
    assert stallscope("install-probe", folder / "probe").returncode == 0
    return pids, stack.enter_context(Sidecar(folder, around=[*pids.enter, *SIDECAR_CAPABILITIES], **settings))


class Container(Client, Job):
    """vLLM under another UID, in a mount namespace where the home folder and /tmp hold only what it needs."""

    def __init__(self, pids, folder, flags, port):
        venv, self.folder = environments.folder(environments.CURRENT), folder / "faults"
        self.folder.mkdir(exist_ok=True)
        self.folder.chmod(0o777)
        python, plugins = (venv / "bin" / "python").resolve().parents[1], environments.HERE / "plugins"
        kept = [str(path) for path in (venv, python, environments.models(), plugins)]
        volumes = {
            **dict(zip(kept, kept, strict=True)),
            **{f"{folder}/{n}": f"/tmp/{n}" for n in ("journals", "probe", "faults")},
        }
        script = ["mount -t tmpfs none /mnt"]
        script += [f"mkdir /mnt/{n}; mount --bind {shlex.quote(source)} /mnt/{n}" for n, source in enumerate(volumes)]
        script += [f"mount -t tmpfs none {shlex.quote(str(Path.home()))}", "mount -t tmpfs none /tmp", "cd /tmp"]
        script += [
            f"mkdir -p {to}; mount --bind /mnt/{n} {to}" for n, to in enumerate(map(shlex.quote, volumes.values()))
        ]
        env = environments.variables(environments.CURRENT)
        env |= {"PYTHONPATH": f"/tmp/probe{os.pathsep}{plugins}", "STALLSCOPE_DIR": "/tmp/journals", "USER": "vllm"}
        env |= {"HOME": "/tmp", "VLLM_CACHE_ROOT": "/tmp/cache", "FAULT_FOLDER": "/tmp/faults"}
        isolated = [
            *pids.enter,
            "unshare",
            "--mount",
            "sh",
            "-ec",
            "\n".join([*script, 'exec "$@"']),
            "sh",
            *STOCK_USER,
        ]
        Job.__init__(self, [*isolated, *self._command("llama", flags, port)], folder / "vllm.log", env)
        self._await_start()
