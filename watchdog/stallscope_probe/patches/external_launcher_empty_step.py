"""Follows a step that has no tokens with a dummy step, so that the rank still joins its peers' DP all-reduce."""

import sys
from typing import Any

from stallscope_probe.patches.shape import AlreadyFixed, Source
from stallscope_probe.recording.state import Function
from stallscope_probe.wrapping import wrap

_DUMMY_STEP = ("_dummy_run", "execute_dummy_batch")


def check_shape(worker: Any) -> None:
    run = Source(type(worker.model_runner), "execute_model")
    # The engine has one dummy step of its own, for a rank that has no request at all.
    step = Source(sys.modules["vllm.v1.engine.llm_engine"].LLMEngine, "step")
    between = (
        Source(type(worker), "execute_model"),
        Source(sys.modules["vllm.v1.engine.core"].EngineCore, "step"),
        Source(sys.modules["vllm.v1.engine.core_client"].InprocClient, "get_output"),
    )
    if any(method.calls(*_DUMMY_STEP) for method in (run, *between)) or step.calls(*_DUMMY_STEP) > 1:
        raise AlreadyFixed("a step with no tokens makes a dummy run")
    run.expect(run.calls("no_forward"), "does not return early from a step with no tokens")
    run.expect(not run.mentions("external_launcher"), "has a case of its own for the external launcher")
    step.expect(step.calls(*_DUMMY_STEP) == 1, "does not run dummy steps on idle ranks")


def apply(worker: Any) -> None:
    def decorate(execute_model: Function) -> Function:
        def execute_model_in_step_with_peers(scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            output = execute_model(scheduler_output, *args, **kwargs)
            if not scheduler_output.total_num_scheduled_tokens:
                worker.execute_dummy_batch()
            return output

        return execute_model_in_step_with_peers

    wrap(worker, "execute_model", decorate, purpose=__name__)
