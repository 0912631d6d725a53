"""Opens this process's journal once it turns out to be part of a vLLM."""

import contextlib
import os
import socket
import sys
import time
import uuid

from stallscope_probe import __version__, mistakes, setting
from stallscope_probe.hooks.vllm import helper_thread, ray_actors, releases, setup
from stallscope_probe.journal import folder
from stallscope_probe.journal.writer import Journal
from stallscope_probe.recording import compiled
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import SWITCHES, log, threads

_LAUNCH = "STALLSCOPE_LAUNCH"
_ANNOUNCED = "STALLSCOPE_ANNOUNCED_LAUNCH"
_WARNED = "STALLSCOPE_WARNED_OF_FOLDER"


class _Process:
    recorder: Recorder | None = None
    tried = False
    launcher: int | None = None


def stays_out_of_snapshot() -> bool:
    """CRIU restores a process only if each of its files is still there, and gives it a clock that no sidecar shares."""
    if getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None) != releases.SNAPSHOT_PROGRAM:
        return False
    os.environ["STALLSCOPE_PROBE"] = "off"  # for its engines and workers
    log.warning(
        "stallscope: the probe stays off in a vLLM snapshot, which could not be restored with a journal open. "
        "Watch the restored server with `stallscope serve --attach`."
    )
    return True


def stays_out_of_preload() -> bool:
    """`vllm preload` keeps weights on the GPUs for restarts. It never serves, and no kill of ours may reach it."""
    if os.path.basename(sys.argv[0]) != "vllm" or sys.argv[1:2] != ["preload"]:
        return False
    os.environ["STALLSCOPE_PROBE"] = "off"  # for its daemons
    return True


def claim_launch() -> None:
    """As soon as the plugin loads, since vLLM 0.6 spawns its engine before its front end has a role."""
    if _LAUNCH not in os.environ:
        _start_launch()


def _start_launch() -> None:
    os.environ[_LAUNCH], _Process.launcher = uuid.uuid4().hex, os.getpid()


def is_launcher() -> bool:
    return _Process.launcher == os.getpid()


def _is_a_program_of_its_own() -> bool:
    """vLLM starts its further front ends through multiprocessing. Any other has only inherited its launch."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is None or multiprocessing.parent_process() is None


def current() -> Recorder | None:
    return _Process.recorder


def join(role: str, *, can_log: bool = True) -> Recorder | None:
    """Helper processes that vLLM forks or spawns never get a role, and so cost no journal.

    `can_log` is false while vLLM may have yet to set up its logging.
    """
    if not _Process.tried:
        _Process.tried = True
        if role == "frontend" and not is_launcher() and _is_a_program_of_its_own():
            _start_launch()
        _Process.recorder = _open()
        for switch in SWITCHES:
            switch.connect(_Process.recorder)
    recorder = _Process.recorder
    if recorder is not None and role not in recorder.roles:
        recorder.roles.append(role)
        recorder.journal.add_fact("identity", roles=recorder.roles)
    if recorder is not None and can_log:
        _announce(recorder)
    threads.current.foreground = True
    return recorder


def close() -> None:
    """Ends this launch, as if the process had exited."""
    if recorder := _Process.recorder:
        recorder.is_closed = True
        recorder.journal.unlock()
    _start_launch()


def forget_parent() -> None:
    """Leaves the journal as it is. After a fork, it and its lock stay the parent's."""
    _Process.recorder, _Process.tried = None, False
    for switch in SWITCHES:
        switch.connect(None)


def _open() -> Recorder | None:
    directory = folder.configured()
    claim_launch()
    launch, root = os.environ[_LAUNCH], is_launcher()
    try:
        journal = Journal(directory)
    except OSError as error:
        if os.environ.get(_WARNED) != directory:
            os.environ[_WARNED] = directory  # children would say the same
            log.warning(
                "stallscope: cannot write a journal in %s (%s), so vLLM runs unwatched. Patches are still applied. "
                "Set STALLSCOPE_DIR to a writable tmpfs with 2 MB free for each vLLM process, or "
                "STALLSCOPE_PROBE=off.",
                directory,
                error.strerror,
            )
        return None
    hot_path = compiled.hot_path()
    journal.add_fact(
        "identity",
        hot_path="compiled" if hot_path.twins else "python",
        hot_path_reason=hot_path.reason,
        launch=launch,
        root=root,
        is_ray_actor=ray_actors.is_actor(),
        supervisor=os.environ.get("STALLSCOPE_SUPERVISOR"),
        host=socket.gethostname(),
        node=os.environ.get("STALLSCOPE_NODE", "")[:253] or None,
        boot=_boot_id(),
        started=time.monotonic_ns(),
        wall_offset=time.time_ns() - time.monotonic_ns(),
        versions={
            "probe": __version__,
            "python": sys.version.split()[0],
            **{name: version for name in ("vllm", "torch") if (version := installed_version(name))},
            **setup.library_versions(),
        },
    )
    recorder = compiled.new_recorder(journal)
    recorder.touch()
    helper_thread.start(recorder)
    return recorder


def _announce(recorder: Recorder) -> None:
    if os.environ.get(_ANNOUNCED) != (launch := os.environ[_LAUNCH]):
        os.environ[_ANNOUNCED] = launch
        log.info(
            "stallscope %s is on: it records collectives and steps in %s, with STALLSCOPE_PATCHES=%s. "
            "STALLSCOPE_PROBE=off turns all of it off.",
            __version__,
            recorder.journal.folder,
            setting("PATCHES"),
        )
        for mistake in mistakes():
            log.error("stallscope: %s", mistake)


def _boot_id() -> str:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""


def installed_version(package: str) -> str | None:
    version = getattr(sys.modules.get(package), "__version__", None)
    return None if version is None else str(version)
