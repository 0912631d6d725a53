"""The miniature's layers that talk to other ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stallscope.demo.parallel import GroupCoordinator

HIDDEN = 64


def row_parallel_linear(hidden: Any, tp: GroupCoordinator | None, *, reduce: bool = True) -> Any:
    partial = torch.tanh(hidden @ torch.eye(HIDDEN))
    return tp.all_reduce(partial) if tp and reduce else partial


def gather_logits(hidden: Any, tp: GroupCoordinator | None) -> Any:
    return tp.all_gather(hidden[-1:]) if tp else hidden[-1:]


@contextmanager
def set_forward_context(tokens: int, dp: GroupCoordinator | None) -> Iterator[None]:
    """DP ranks tell each other their batch sizes before every forward pass."""
    if dp:
        sizes = torch.zeros(dp.world_size, dtype=torch.int32)
        sizes[dp.rank] = tokens
        dp.all_reduce(sizes)
    yield
