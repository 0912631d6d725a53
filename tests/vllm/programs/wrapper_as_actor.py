"""Makes a Ray actor of vLLM's worker wrapper, as the Ray executor of releases such as 0.19.1 does."""

import json
import sys

import ray
from results import hand_over
from vllm.plugins import load_general_plugins
from vllm.v1.worker.worker_base import WorkerWrapperBase

load_general_plugins()
ray.init(include_dashboard=False)
wrapper = ray.remote(WorkerWrapperBase).remote(rpc_rank=0)
is_ready = ray.get(wrapper.__ray_ready__.remote())
hand_over(json.loads(sys.argv[1]), {"is_hooked": "worker" in vars(WorkerWrapperBase), "is_ready": is_ready})
