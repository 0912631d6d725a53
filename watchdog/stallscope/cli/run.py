"""`stallscope run`: a command with the probe, and the sidecar beside it."""

import contextlib
import logging
import os
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

from stallscope.cli import probe_folder
from stallscope.cli.child import Child
from stallscope.settings import SECRETS, Settings
from stallscope.watch.sidecar import Sidecar

log = logging.getLogger("stallscope")


def run(command: list[str], settings: Settings) -> int:
    supervisor = uuid.uuid4().hex
    with _probe(settings) as folder:
        try:
            child = Child(command, _environment(folder, settings, supervisor))
        except OSError as error:
            print(f"stallscope: cannot start {command[0]!r}: {error.strerror}. Give its full path.", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126
        sidecar = _start_sidecar(settings, supervisor)
        status = child.wait()
        if sidecar:
            _stop_sidecar(sidecar)
            if sidecar.terminator.saw_a_hang:
                status = status or 1  # vLLM exits with 0 when its engine dies, and a supervisor would leave it down
    return 128 - status if status < 0 else status


@contextlib.contextmanager
def _probe(settings: Settings) -> Iterator[str | None]:
    """A folder that holds the probe while vLLM runs. Under a read-only root, only the tmpfs may be writable."""
    for parent in (None, settings.dir, "/dev/shm"):
        with contextlib.ExitStack() as stack:
            try:
                folder = stack.enter_context(
                    tempfile.TemporaryDirectory(prefix="stallscope-probe-", dir=parent, ignore_cleanup_errors=True)
                )
                Path(folder).chmod(0o755)
                probe_folder.write(Path(folder))
            except OSError:
                continue
            yield folder
            return
    print("stallscope: no folder is writable, so vLLM runs without the probe. Set TMPDIR to one.", file=sys.stderr)
    yield None


def _environment(folder: str | None, settings: Settings, supervisor: str) -> dict[str, str]:
    environment = {**os.environ, "STALLSCOPE_DIR": str(settings.dir), "STALLSCOPE_SUPERVISOR": supervisor}
    environment["STALLSCOPE_ON_HANG"] = settings.on_hang  # the probe needs it for rescue, and a flag may have set it
    environment.pop("STALLSCOPE_AUTOSTART", None)  # this is its sidecar
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
    if "VLLM_PLUGINS" in environment:  # when set, it leaves out every plugin that it does not name
        allowed = filter(None, (*environment["VLLM_PLUGINS"].split(","), "stallscope"))
        environment["VLLM_PLUGINS"] = ",".join(dict.fromkeys(allowed))
    for name in SECRETS:
        environment.pop(f"STALLSCOPE_{name.upper()}", None)
    return environment


def _start_sidecar(settings: Settings, supervisor: str) -> Sidecar | None:
    """vLLM is running by now, and nothing that goes wrong here may end it."""
    sidecar = None
    try:
        from stallscope.cli import serving

        sidecar = serving.start_sidecar(settings, supervisor)
        listener = serving.listen(settings)
        threading.Thread(target=serving.serve, args=(sidecar, settings, listener), name="http", daemon=True).start()
    except OSError as error:
        address = f"{settings.host}:{settings.port}"
        log.error(
            "Cannot listen on %s (%s), so the sidecar runs without its HTTP routes. Choose another --port.",
            address,
            error.strerror,
        )
    except Exception:
        log.exception("The sidecar did not start, so vLLM runs unwatched. Please report this.")
    return sidecar


def _stop_sidecar(sidecar: Sidecar) -> None:
    """Nothing that goes wrong here may replace vLLM's exit status."""
    try:
        sidecar.stop()
        sidecar.remove_stopped()
    except Exception:
        log.exception("The sidecar's final check failed, so the newest incident may be missing. Please report this.")
