"""Tells from a log's own clock for how long a start has stood still, and at which step."""

from stallscope.probeless.observations import Moment, Observations, StartUpStep, StartUpWait
from stallscope.probeless.text.wrappers import Line
from stallscope.vllm import log_lines, processes

_ORDINARY_LEVELS = ("DEBUG", "INFO", "WARNING")


class StartUpReader:
    """An engine's or a worker's line is progress. The lines of those that wait for them only move the clock."""

    def __init__(self, run: Observations) -> None:
        self._run = run
        self._step: StartUpStep = "other"
        self._since: float | None = None
        self._is_over = False

    def read(self, line: Line, at: Moment, *, is_stopped: bool) -> None:
        run, text = self._run, line.text
        if self._is_over or log_lines.REQUEST_TEXT.search(text):
            return
        if found := log_lines.AWAITS_PLACEMENT.search(text):
            run.start_up_wait = StartUpWait("placement", int(found[1]), line.quote)
            return
        self._is_over = (is_stopped and at.is_timed) or bool(log_lines.PARENT_EXITED.search(text))
        step = None if self._is_over else self._step_after(line)
        if step is not None:
            self._step, self._since, run.start_up_wait = step, at.seconds if at.is_timed else None, None
            run.progress_at = self._since
            run.latest = line.quote if at.is_timed else run.latest
        elif at.is_timed and (line.level or line.process.pid):
            if log_lines.AWAITS_OTHER_NODE.search(text) and self._step == "other":
                self._step = "rendezvous"
            elif log_lines.QUEUE_NOTICE.search(text) and self._step == "other":
                self._step = "warm_up"  # the queues open once the model is loaded
            self._since = at.seconds if self._since is None else self._since
            if not (run.start_up_wait and run.start_up_wait.step == "placement"):
                run.start_up_wait = StartUpWait(self._step, at.seconds - self._since, line.quote)

    def _step_after(self, line: Line) -> StartUpStep | None:
        """None if the line shows no progress."""
        text = line.text
        if log_lines.NCCL_START.search(text):
            return "nccl"
        if log_lines.JOINS_WORLD.search(text):
            return "rendezvous"
        if log_lines.GROUPS_READY.search(text) or log_lines.ENGINE_READY.search(text):
            return "other"
        if log_lines.MODEL_LOADED.search(text) or log_lines.KV_CACHE_SIZE.search(text):
            return "warm_up"
        waits = (log_lines.AWAITS_ENGINES, log_lines.AWAITS_OTHER_NODE, log_lines.QUEUE_NOTICE, log_lines.HEALTH_ANSWER)
        if processes.is_front_end(line.process.title) or any(wait.search(text) for wait in waits):
            return None
        is_progress_bar = "%|" in text or "% Completed" in text
        if "NCCL " in text and not line.module:  # NCCL's own debug lines, which go on while it tries to connect
            return None
        if line.level not in _ORDINARY_LEVELS and not is_progress_bar:
            return None
        is_connecting = line.level == "DEBUG" or log_lines.CONNECTING_MODULE.match(line.module) or "nccl" in text
        return self._step if self._step == "warm_up" or is_connecting else "other"
