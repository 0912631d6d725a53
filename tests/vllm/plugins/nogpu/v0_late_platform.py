from nogpu.v1_platform import NoGpuPlatform


class V0Platform(NoGpuPlatform):
    Stream = Event = None

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "vllm.attention.backends.xformers.XFormersBackend"

    @classmethod
    def check_and_update_config(cls, config):
        parallel = config.parallel_config
        parallel.worker_cls = parallel.sd_worker_cls = "nogpu.v0_late_worker.NoGpuWorker"
        if config.speculative_config:
            parallel.worker_cls = "vllm.spec_decode.spec_decode_worker.create_spec_worker"
        config.cache_config.block_size = 16
