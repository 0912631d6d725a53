"""Each deployment's own settings. An autostarted sidecar is shared by vLLMs that may want different things."""

import contextlib
import json
import logging
import os
from collections.abc import Sequence

from stallscope import settings
from stallscope.model.snapshot import Deployment, Process
from stallscope.settings import Settings
from stallscope.watch.log_summary import VllmLog
from stallscope_exporters.report import plain
from stallscope_probe.journal import layout

log = logging.getLogger("stallscope")

_MAX_BYTES = 1 << 16
# A sidecar has one of each, so these come from the vLLM that started it.
_OF_THE_SIDECAR = ("host", "port", "token", "state_dir", "peers", "page_url")
# A sidecar that runs as root must not send or write anything to a place that another user has chosen.
_FROM_OTHER_USERS = [f"STALLSCOPE_{name}" for name in ("ON_HANG", "KILLS_PER_HOUR", "STALL_SECONDS", "HANG_SECONDS")]


class OwnSettings:
    """Reads the variables that each probe leaves beside its journal.

    A deployment that left none gets the defaults, and so is only reported.
    """

    def __init__(self, sidecar: Settings, vllm_log: VllmLog, problems: Sequence[str] = ()) -> None:
        """`problems` are the sidecar's own. Each vLLM that relies on it gets them in its log."""
        self._sidecar, self._vllm_log, self._problems = sidecar, vllm_log, problems
        self._defaults, _ = settings.of_variables({})
        self._by_process: dict[str, Settings] = {}
        self._by_name: dict[str, Settings] = {}

    def of(self, deployment: Deployment) -> Settings:
        """Only the loop's thread calls this."""
        processes = sorted(deployment.local, key=lambda process: process.identity.order)
        own = next(filter(None, map(self._of_process, processes)), self._defaults)
        if deployment.is_alive or deployment.name not in self._by_name:
            self._by_name[deployment.name] = own
        return own

    def named(self, name: str) -> Settings:
        """The settings of the latest start under this name, since an incident outlasts the start that it began in."""
        return self._by_name.get(name, self._defaults)

    def _of_process(self, process: Process) -> Settings | None:
        key = process.identity.key
        if key not in self._by_process and (variables := self._variables(process)) is not None:
            own, mistakes = settings.of_variables(variables)
            self._by_process[key] = own
            if process.alive:
                self._tell(process, own, mistakes)
        return self._by_process.get(key)

    def _variables(self, process: Process) -> dict[str, str] | None:
        path = self._sidecar.dir / (process.identity.key + layout.SETTINGS_SUFFIX)
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with contextlib.suppress(OSError, ValueError, TypeError), open(os.open(path, flags), "rb") as file:
            if (owner := os.fstat(file.fileno()).st_uid) == process.identity.uid:
                variables = dict(json.loads(file.read(_MAX_BYTES))).items()
                return {
                    name: str(value) for name, value in variables if owner == os.geteuid() or name in _FROM_OTHER_USERS
                }
        return None

    def _tell(self, process: Process, own: Settings, mistakes: Sequence[str]) -> None:
        records = [(logging.ERROR, plain(" ".join(problems)))] if (problems := (*mistakes, *self._problems)) else []
        ignored = [
            f"STALLSCOPE_{name.upper()}"
            for name in _OF_THE_SIDECAR
            if getattr(own, name) not in (getattr(self._sidecar, name), getattr(self._defaults, name))
        ]
        if ignored and not mistakes:
            text = f"{', '.join(ignored)} had no effect, since another vLLM started the sidecar that watches this one."
            records.append((logging.WARNING, f"{text} For a sidecar of its own, set another STALLSCOPE_DIR."))
        for level, text in records:
            log.log(level, "%s: %s", plain(process.identity.deployment), text)
        self._vllm_log.post(process, records)
