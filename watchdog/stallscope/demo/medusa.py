"""Draft heads that are split over the TP group, though only the driver runs them."""

from typing import Any

from stallscope.demo.layers import gather_logits
from stallscope.demo.parallel import GroupCoordinator


def compute_logits(hidden: Any, tp: GroupCoordinator | None) -> Any:
    return gather_logits(hidden, tp)
