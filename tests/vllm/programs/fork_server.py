"""A supervisor that starts `vllm ARGUMENTS` again whenever it ends. It imports vLLM once, so that a start is short."""

import contextlib
import importlib
import os
import signal
import sys

from vllm.entrypoints.cli.main import main

for module in ("entrypoints.cli.serve", "v1.engine.async_llm", "v1.engine.core", "v1.worker.cpu_worker"):
    importlib.import_module(f"vllm.{module}")

sys.argv[0] = "vllm"
while child := os.fork():
    os.waitpid(child, 0)
    with contextlib.suppress(ProcessLookupError):  # as when a container ends
        os.killpg(child, signal.SIGKILL)
os.setpgid(0, 0)
main()
