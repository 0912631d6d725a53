"""`stallscope run`: a command with the probe, and the sidecar beside it."""

import logging
import os
import signal
import sys
import tempfile
import threading
import uuid
from pathlib import Path

from stallscope.cli import probe_folder
from stallscope.cli.settings import Settings
from stallscope.watch.sidecar import Sidecar

log = logging.getLogger("stallscope")

_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_SI_KERNEL = 0x80


def run(command: list[str], settings: Settings, host: str, port: int) -> int:
    supervisor = uuid.uuid4().hex
    # Blocked before any thread starts, so that only sigwaitinfo below gets them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    with tempfile.TemporaryDirectory(prefix="stallscope-probe-", ignore_cleanup_errors=True) as folder:
        Path(folder).chmod(0o755)
        probe_folder.write(Path(folder))
        environment = _environment(folder, settings, supervisor)
        try:
            ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
            child = os.posix_spawnp(command[0], command, environment, setsigmask=mask, setsigdef=ignored_by_python)
        except OSError as error:
            print(f"stallscope: cannot start {command[0]!r}: {error.strerror}. Give its full path.", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126
        sidecar = _start_sidecar(settings, supervisor, host, port)
        status = _wait(child)
        if sidecar:
            _stop_sidecar(sidecar)
            if sidecar.terminator and sidecar.terminator.saw_a_hang:
                status = status or 1  # vLLM exits with 0 when its engine dies, and a supervisor would leave it down
    return 128 - status if status < 0 else status


def _environment(folder: str, settings: Settings, supervisor: str) -> dict[str, str]:
    environment = {**os.environ, "STALLSCOPE_DIR": str(settings.dir), "STALLSCOPE_SUPERVISOR": supervisor}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
    if "VLLM_PLUGINS" in environment:  # when set, it leaves out every plugin that it does not name
        allowed = filter(None, (*environment["VLLM_PLUGINS"].split(","), "stallscope"))
        environment["VLLM_PLUGINS"] = ",".join(dict.fromkeys(allowed))
    environment.pop("STALLSCOPE_TOKEN", None)
    return environment


def _start_sidecar(settings: Settings, supervisor: str, host: str, port: int) -> Sidecar | None:
    """vLLM is running by now, and nothing that goes wrong here may end it."""
    sidecar = None
    try:
        from stallscope.cli import serving

        sidecar = serving.start_sidecar(settings, supervisor)
        listener = serving.listen(host, port)
        threading.Thread(target=serving.serve, args=(sidecar, settings, listener), name="http", daemon=True).start()
    except OSError as error:
        log.error(
            "Cannot listen on %s:%d (%s), so there is no HTTP. Choose another --port.", host, port, error.strerror
        )
    except Exception:
        log.exception("The sidecar did not start; vLLM runs on. Please report this.")
    return sidecar


def _stop_sidecar(sidecar: Sidecar) -> None:
    """Nothing that goes wrong here may replace vLLM's exit status."""
    try:
        sidecar.stop()
    except Exception:
        log.exception("The sidecar's last look failed, so the newest incident may be missing. Please report this.")


def _wait(child: int) -> int:
    """The child is never reaped, so a late signal cannot reach another process under its PID."""
    threading.Thread(target=_pass_on_signals, args=(child,), name="signals", daemon=True).start()
    ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    assert ended is not None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _pass_on_signals(child: int) -> None:
    while True:
        # Not sigtimedwait: after a SIGSTOP that outlasts its timeout, CPython returns a signal that nobody sent.
        received = signal.sigwaitinfo(_PASSED_ON)
        # A terminal sends Ctrl-C to the child as well, and a second one would cut its shutdown short.
        if received.si_code != _SI_KERNEL or received.si_signo == signal.SIGHUP:
            os.kill(child, received.si_signo)
