"""Repeats the drafter's dummy run until it makes as many forward passes, and so DP all-reduces, as `propose`.

On 0.11.1 and 0.11.2 each rank also replays the drafter's CUDA graph of its own batch size. The graph of a MoE drafter
holds collectives of that size, so ranks with unequal batches hang. Such a drafter therefore runs without its graphs,
as it does on 0.11.0, and each collective then takes the sizes that the ranks have agreed on for that pass.
"""

from typing import Any

from stallscope_probe.patches.shape import AlreadyFixed, Source
from stallscope_probe.recording.state import Function
from stallscope_probe.wrapping import wrap


def check_shape(worker: Any) -> None:
    if not makes_one_dummy_pass(worker.model_runner):
        raise AlreadyFixed("the drafter's dummy run loops")


def apply(worker: Any) -> None:
    drafter, passes = worker.model_runner.drafter, draft_passes(worker.model_runner)
    if Source(type(drafter), "propose").mentions("cudagraph_runtime_mode") and _has_experts(drafter.model):
        drafter.use_cuda_graph = False

    def decorate(dummy_run: Function) -> Function:
        def dummy_run_as_long_as_propose(*args: Any, **kwargs: Any) -> None:
            for _ in range(passes):
                dummy_run(*args, **kwargs)

        return dummy_run_as_long_as_propose

    wrap(drafter, "dummy_run", decorate, purpose=__name__)


def _has_experts(model: Any) -> bool:
    return any(kind.__name__ == "FusedMoE" for layer in model.modules() for kind in type(layer).__mro__)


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
    """How many forward passes `propose` makes: one for each token, each level of a tree, or all tokens together."""
    drafter = runner.drafter
    if getattr(drafter, "parallel_drafting", False):
        return 1
    backends = [group.backend for groups in getattr(runner, "attn_groups", ()) for group in groups]
    if drafter.num_speculative_tokens > 1 and any(backend.get_name().startswith("TREE_ATTN") for backend in backends):
        return len(drafter.cu_drafts_per_level)
    return int(drafter.num_speculative_tokens)
