"""Has every DP engine ignore a resume unless a pause is in force, which is something that they all agree on."""

import inspect
from typing import Any

from stallscope_probe.patches.shape import AlreadyFixed, Source
from stallscope_probe.recording.state import Function
from stallscope_probe.wrapping import wrap


def check_shape(engine: Any) -> None:
    resume = Source(type(engine), "resume_scheduler")
    resume.expect(resume.calls("has_unfinished_dp") == 1, "does not make one all-reduce")
    resume.expect(resume.mentions("pending_pause") and resume.mentions("ignore_start_dp_wave"), "knows no agreed pause")
    if "if not self.ignore_start_dp_wave" in inspect.getsource(inspect.unwrap(type(engine).resume_scheduler)):
        raise AlreadyFixed("it ignores a resume without a pause")


def apply(engine: Any) -> None:
    def decorate(resume: Function) -> Function:
        def resume_if_paused(*args: Any, **kwargs: Any) -> Any:
            return resume(*args, **kwargs) if engine.pending_pause or engine.ignore_start_dp_wave else None

        return resume_if_paused

    wrap(engine, "resume_scheduler", decorate, purpose=__name__)
