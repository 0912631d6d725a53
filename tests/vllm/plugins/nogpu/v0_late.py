"""The entry point for V0 on vLLM 0.9. vLLM is still being imported when it is called."""

import sys


def platform():
    sys.modules["vllm.cumem_allocator"] = None  # it needs libcuda, and vLLM does without it
    return "nogpu.v0_late_platform.V0Platform"
