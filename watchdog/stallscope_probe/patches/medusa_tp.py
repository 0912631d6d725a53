"""Gives the Medusa heads a TP of 1, with which vLLM runs them on the driver alone, over the whole vocabulary."""

import copy
from typing import Any

from stallscope_probe.bugs import MEDUSA_TP
from stallscope_probe.journal.codes import PatchReason
from stallscope_probe.patches import gate
from stallscope_probe.patches.shape import AlreadyFixed, Source
from stallscope_probe.recording.state import Function
from stallscope_probe.wrapping import wrap

MODULE = "vllm.spec_decode.spec_decode_worker"
DECISION = "_stallscope_medusa_tp"


def watch(module: Any) -> None:
    """The worker is built before the probe meets it, so this patch decides as it is built."""
    worker = module.SpecDecodeWorker

    def decorate(create_worker: Function) -> Function:
        def create_with_whole_heads(*args: Any, **kwargs: Any) -> Any:
            decision = _consider(worker, kwargs.get("draft_worker_kwargs"))
            created = create_worker(*args, **kwargs)
            setattr(created, DECISION, decision)
            return created

        return create_with_whole_heads

    wrap(worker, "create_worker", decorate, purpose=MEDUSA_TP.id)


def check_shape(worker: Any) -> None:
    create, follow = Source(worker, "create_worker"), Source(worker, "_run_non_driver_rank")
    create.expect(create.calls("maybe_wrap_worker"), "cannot run a drafter on fewer ranks")
    if follow.calls("get_spec_proposals", "sampler_output"):
        raise AlreadyFixed("every rank runs the Medusa heads")


def _consider(worker: Any, draft: Any) -> gate.Decision:
    try:
        holder = vars(draft["vllm_config"]) if "vllm_config" in draft else draft  # up to 0.6.3 there is no VllmConfig
        parallel = copy.copy(holder["parallel_config"])
        method = holder["model_config"].hf_config.model_type
        config = {"runner": "v0", "spec_method": method, "draft_tp": parallel.tensor_parallel_size}
        decision = gate.decide(MEDUSA_TP, config, lambda: check_shape(worker))
        if decision.state == "applied":
            parallel.tensor_parallel_size, parallel.world_size = 1, parallel.pipeline_parallel_size
            holder["parallel_config"] = parallel
    except Exception as error:
        return gate.decided("refused", PatchReason.ERROR, f"reading the drafter's config raised {type(error).__name__}")
    return decision
