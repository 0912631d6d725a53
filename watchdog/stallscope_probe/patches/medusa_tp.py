"""Gives the Medusa heads a TP of 1, with which vLLM runs them on the driver alone, over the whole vocabulary.

Each function takes the keyword arguments of `SpecDecodeWorker.create_worker`.
"""

import copy
import sys
from typing import Any

from stallscope_probe.bugs.entry import Config
from stallscope_probe.patches.shape import AlreadyFixed, Source, Unfamiliar

MODULE = "vllm.spec_decode.spec_decode_worker"


def config_of(arguments: Any) -> Config:
    draft = _draft_config(arguments)
    method, size = draft["model_config"].hf_config.model_type, draft["parallel_config"].tensor_parallel_size
    return {"runner": "v0", "spec_method": method, "draft_tp": size}


def check_shape(arguments: Any) -> None:
    if not isinstance(arguments, dict):
        raise Unfamiliar("its worker was not built by SpecDecodeWorker.create_worker")
    worker = sys.modules[MODULE].SpecDecodeWorker
    create, follow = Source(worker, "create_worker"), Source(worker, "_run_non_driver_rank")
    create.expect(create.calls("maybe_wrap_worker"), "cannot run a drafter on fewer ranks")
    if follow.calls("get_spec_proposals", "sampler_output"):
        raise AlreadyFixed("every rank runs the Medusa heads")


def apply(arguments: Any) -> None:
    draft = _draft_config(arguments)
    parallel = copy.copy(draft["parallel_config"])
    parallel.tensor_parallel_size, parallel.world_size = 1, parallel.pipeline_parallel_size
    draft["parallel_config"] = parallel


def _draft_config(arguments: Any) -> Any:
    draft = arguments["draft_worker_kwargs"]
    return vars(draft["vllm_config"]) if "vllm_config" in draft else draft  # up to 0.6.3 there is no VllmConfig
