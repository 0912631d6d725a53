"""Lets vLLM's parent process outlive the engine of a replica that the sidecar has given up."""

import re
import time
from multiprocessing import connection
from typing import Any

from stallscope_probe.journal.orders import OrderFile
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import RESCUE, log
from stallscope_probe.wrapping import before, wrap

GRACE_SECONDS = 3.0
"""How long vLLM waits for an order after an engine has failed, before it shuts down as it does without us."""
_LOOK_SECONDS = 0.05


class _Process:
    fits = False


def watch_engine_manager(module: Any) -> None:
    manager = getattr(module, "CoreEngineProcManager", None)
    _Process.fits = wrap(manager, "monitor_engine_liveness", before(RESCUE, _outlive_lost_engines), purpose="rescue")


def fits() -> bool:
    return _Process.fits


def _outlive_lost_engines(recorder: Recorder, manager: Any) -> None:
    """Runs in the monitor's thread, and returns at the first death that vLLM's own monitor should deal with."""
    orders = OrderFile(recorder.journal.folder, recorder.journal.name)
    while not manager.manager_stopped.is_set():
        by_sentinel = {engine.sentinel: engine for engine in manager.processes}
        for dead in (by_sentinel[sentinel] for sentinel in connection.wait(by_sentinel, timeout=1)):
            if not _is_given_up(dead.name, orders, manager):
                return
            manager.processes = [engine for engine in manager.processes if engine is not dead]
            dead.join()
            log.error(
                "stallscope: %s is gone, and the other replicas serve on. Restart vLLM to get it back.", dead.name
            )


def _is_given_up(name: str, orders: OrderFile, manager: Any) -> bool:
    deadline, replica = time.monotonic() + GRACE_SECONDS, re.search(r"_DP(\d+)$", name)
    while replica and (order := orders.read()):
        if int(replica[1]) in order.lose:
            return True
        if not order.has_spare or time.monotonic() > deadline or manager.manager_stopped.wait(_LOOK_SECONDS):
            break
    return False
