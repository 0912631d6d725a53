"""The entry point for V1's GPU worker on vLLM 0.10 to 0.12. vLLM is still being imported when it is called."""


def platform():
    return "nogpu.v1_platform.NoGpuPlatform"
