import os

from vllm.platforms.interface import Platform, PlatformEnum


def _always(value):
    return classmethod(lambda *args, **kwargs: value)


class NoGpuPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"
    device_control_env_var = "NOGPU_VISIBLE_DEVICES"

    is_pin_memory_available = is_async_output_supported = _always(False)
    supports_v1 = default_v1 = _always(True)
    get_device_name = _always("nogpu")
    get_device_total_memory = _always(1 << 30)
    get_current_memory_usage = _always(0)
    set_device = _always(None)

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        if os.environ.get("NOGPU_TREE_ATTENTION"):
            return "vllm.v1.attention.backends.tree_attn.TreeAttentionBackend"
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "nogpu.v1_worker.NoGpuWorker"
        config.cache_config.block_size = 16
        compilation = config.compilation_config
        compilation.custom_ops, compilation.compile_sizes, compilation.cudagraph_capture_sizes = ["none"], [], []
