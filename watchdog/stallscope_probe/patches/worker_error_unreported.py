"""Ends a worker whose exception in a step would reach nobody, so that the executor's monitor sees it."""

import os
from typing import Any

from stallscope_probe.bugs import facts
from stallscope_probe.hooks.vllm import identity, releases
from stallscope_probe.patches.shape import Unfamiliar
from stallscope_probe.recording.state import Function, log
from stallscope_probe.wrapping import wrap


def check_shape(worker: Any) -> None:
    if not isinstance(getattr(worker, "rank", None), int):
        raise Unfamiliar("its worker has no rank")


def apply(worker: Any) -> None:
    if facts.is_output_rank(worker.rank, identity.config_of(worker.vllm_config)):
        return

    def decorate(step: Function) -> Function:
        def step_or_exit(*args: Any, **kwargs: Any) -> Any:
            try:
                return step(*args, **kwargs)
            except Exception:
                log.exception(
                    "stallscope: the patch worker-error-unreported makes this worker exit, since the other ranks "
                    "would otherwise hang."
                )
                os._exit(1)  # an orderly exit would wait for those peers

        return step_or_exit

    for name in (releases.STEP, *releases.STEP_METHODS):
        wrap(worker, name, decorate, purpose=__name__)
