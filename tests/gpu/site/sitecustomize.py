"""Lets `stallscope selftest` run in a test environment of vLLM's, and gives its ranks the stand-in GPU."""

import os
import sys

sys.path += os.environ["STAND_IN_PATH"].split(os.pathsep)


def answer_as_ras():
    from tests.evidence.ras import RasServer, report_of

    port = int(os.environ["NCCL_RAS_ADDR"].rpartition(":")[2])
    RasServer(report_of(os.getpid(), 0), port=port)


if "stallscope.selftest.rank" in sys.orig_argv:
    import torch
    from vllm.platforms.cpu import CpuPlatform

    from tests.gpu.ranks import stand_in

    rank = int(sys.orig_argv[-3])
    stand_in.install(rank, os.getcwd())
    torch.cuda.is_available = lambda: sys._getframe(1).f_code.co_filename.endswith("selftest/rank.py")
    CpuPlatform.check_and_update_config = classmethod(lambda platform, config: None)  # it would ask for Triton
    if rank == 0:
        answer_as_ras()
