from vllm.attention.backends.xformers import XFormersImpl
from vllm.worker.worker import Worker

from nogpu import v0

v0.prepare_torch()
XFormersImpl.forward = lambda backend, layer, *args, **kwargs: v0.attention(backend, *args)


class NoGpuWorker(Worker):
    init_device = v0.init_device

    def determine_num_available_blocks(self):
        return 128, 0
