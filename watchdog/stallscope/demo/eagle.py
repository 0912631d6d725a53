"""A drafter whose dummy run is shorter than its real one, as vLLM's was until 0.12.0."""

from stallscope.demo.layers import set_forward_context
from stallscope.demo.parallel import GroupCoordinator
from stallscope.demo.scenarios import DRAFT_TOKENS


class EagleProposer:
    def __init__(self, dp: GroupCoordinator | None) -> None:
        self._dp = dp

    def propose(self, tokens: int) -> None:
        for _ in range(DRAFT_TOKENS):
            with set_forward_context(tokens, self._dp):
                tokens = 1

    def dummy_run(self, tokens: int) -> None:
        with set_forward_context(tokens, self._dp):
            pass
