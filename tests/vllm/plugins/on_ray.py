"""Lets vLLM's CPU platform place its workers on the GPUs that a test's Ray pretends to have."""

import os


def _placement(_actor):
    import ray

    return ray.get_runtime_context().get_node_id(), list(map(int, ray.get_gpu_ids()))


def install():
    if "RAY_OVERRIDE_RESOURCES" not in os.environ:
        return
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.executor import ray_executor_v2, ray_utils

    CpuPlatform.ray_device_key = "GPU"
    for actor in filter(None, (ray_executor_v2.RayWorkerProc, getattr(ray_utils, "RayWorkerWrapper", None))):
        actor.get_node_and_physical_gpu_ids = _placement  # an actor is asked before it has loaded any plugin
