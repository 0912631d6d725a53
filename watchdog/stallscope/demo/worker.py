"""The miniature's worker and model runner."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch

from stallscope.demo import medusa
from stallscope.demo.eagle import EagleProposer
from stallscope.demo.layers import HIDDEN, gather_logits, row_parallel_linear, set_forward_context
from stallscope.demo.parallel import GroupCoordinator

_LAYERS = 2


@dataclass
class SchedulerOutput:
    total_num_scheduled_tokens: int
    num_scheduled_tokens: dict[str, int]
    scheduled_new_reqs: list[Any] = field(default_factory=list)
    scheduled_cached_reqs: list[Any] = field(default_factory=list)
    scheduled_spec_decode_tokens: dict[str, list[int]] = field(default_factory=dict)
    finished_req_ids: set[str] = field(default_factory=set)


class ModelRunner:
    def __init__(self, tp: GroupCoordinator | None, dp: GroupCoordinator | None, drafter: str | None) -> None:
        self.tp, self.dp = tp, dp
        self.drafter = EagleProposer(dp) if drafter == "eagle" else None
        self.runs_medusa = self.skips_all_reduce = False

    def execute_model(self, tokens: int) -> None:
        hidden = self._forward(tokens)
        gather_logits(hidden, self.tp)
        if self.drafter:
            self.drafter.propose(tokens)
        if self.runs_medusa:
            medusa.compute_logits(hidden, self.tp)

    def _dummy_run(self, tokens: int) -> None:
        self._forward(tokens)
        if self.drafter:
            self.drafter.dummy_run(tokens)

    def _forward(self, tokens: int) -> Any:
        with set_forward_context(tokens, self.dp):
            hidden = torch.ones(tokens, HIDDEN)
            for _ in range(_LAYERS):
                hidden = self._mlp(self._attention(hidden))
            return hidden

    def _attention(self, hidden: Any) -> Any:
        return row_parallel_linear(hidden, self.tp)

    def _mlp(self, hidden: Any) -> Any:
        reduce, self.skips_all_reduce = not self.skips_all_reduce, False
        return row_parallel_linear(hidden, self.tp, reduce=reduce)


class Worker:
    model_runner: ModelRunner

    def __init__(self, vllm_config: SimpleNamespace, rank: int) -> None:
        self.vllm_config, self.rank = vllm_config, rank

    def compile_or_warm_up_model(self) -> None:
        self.model_runner._dummy_run(1)

    def execute_model(self, scheduler_output: SchedulerOutput) -> None:
        if scheduler_output.total_num_scheduled_tokens:
            self.model_runner.execute_model(scheduler_output.total_num_scheduled_tokens)

    def execute_dummy_batch(self) -> None:
        self.model_runner._dummy_run(1)
