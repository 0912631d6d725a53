"""Repeats the drafter's dummy run until it makes as many forward passes, and so DP all-reduces, as `propose`."""

from typing import Any

from stallscope_probe.patches.shape import AlreadyFixed, Source
from stallscope_probe.recording.state import Function
from stallscope_probe.wrapping import wrap


def check_shape(worker: Any) -> None:
    if not makes_one_dummy_pass(worker.model_runner):
        raise AlreadyFixed("the drafter's dummy run loops")


def apply(worker: Any) -> None:
    passes = draft_passes(worker.model_runner)

    def decorate(dummy_run: Function) -> Function:
        def dummy_run_as_long_as_propose(*args: Any, **kwargs: Any) -> None:
            for _ in range(passes):
                dummy_run(*args, **kwargs)

        return dummy_run_as_long_as_propose

    wrap(worker.model_runner.drafter, "dummy_run", decorate, purpose=__name__)


def makes_one_dummy_pass(runner: Any) -> bool:
    drafter = type(runner.drafter)
    dummy, caller, real = Source(drafter, "dummy_run"), Source(type(runner), "_dummy_run"), Source(drafter, "propose")
    if dummy.calls_in_loop("set_forward_context") or caller.calls_in_loop("dummy_run"):
        return False
    dummy.expect(dummy.calls("set_forward_context") == 1, "does not make exactly one forward pass")
    real.expect(real.calls("set_forward_context") == 2, "does not make one forward pass and then a loop of them")
    # With DP syncs of its own, `propose` would make all-reduces that no number of dummy runs matches.
    real.expect(not real.calls("across_dp", "dp_padding", "all_reduce"), "synchronises DP ranks itself")
    return True


def draft_passes(runner: Any) -> int:
    """One for each speculative token; with tree attention, one for each level of the tree."""
    drafter = runner.drafter
    backends = [group.backend for groups in getattr(runner, "attn_groups", ()) for group in groups]
    if drafter.num_speculative_tokens > 1 and any(each.get_name().startswith("TREE_ATTN") for each in backends):
        return len(drafter.cu_drafts_per_level)
    return int(drafter.num_speculative_tokens)
