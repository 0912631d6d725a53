"""The traffic of a dense model and of a MoE, through vLLM's own coordinators."""

import inspect
from types import SimpleNamespace

import torch
from layers import row_parallel
from vllm.distributed import get_ep_group
from vllm.forward_context import get_forward_context

HIDDEN = 16


def block(hidden, weight, is_strided=False):
    return row_parallel(hidden, weight, is_strided)


class Dense:
    def __init__(self, place):
        self._weight, self._compiled = torch.eye(HIDDEN, device=place), torch.compile(block, fullgraph=True)

    def __call__(self, hidden, step):
        for _ in range(step.layers):
            if step.how == "compiled":
                torch._dynamo.maybe_mark_dynamic(hidden, 0)
                hidden = self._compiled(hidden, self._weight)
            else:
                hidden = block(hidden, self._weight, step.is_strided)
        return hidden


class DeepEPLLPrepareAndFinalize:
    """By its name and methods. The real one needs DeepEP, whose kernels take any number of tokens from each rank."""

    def __init__(self, device):
        self._device = device

    def supports_async(self):
        return False

    def prepare(self, hidden, *args, **kwargs):
        self._device.launch("ep dispatch deepep")
        return hidden, None, None, None, None

    def finalize(self, *args):
        self._device.launch("ep combine deepep")


class Experts:
    """The experts themselves are left out."""

    def __init__(self, device):
        from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl
        from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNaiveDPEPModular
        from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

        experts = SimpleNamespace(
            moe_config=SimpleNamespace(moe_parallel_config=SimpleNamespace(dp_size=2, use_ep=True)),
            router_weight_application=lambda: None,
            finalize_weight_and_reduce_impl=TopKWeightAndReduceNoOP,
            expects_unquantized_inputs=True,
            quant_config=None,
        )
        ways = {"modular": MoEPrepareAndFinalizeNaiveDPEPModular(), "deepep": DeepEPLLPrepareAndFinalize(device)}
        self._kernels = {name: FusedMoEKernelModularImpl(way, experts) for name, way in ways.items()}

        # As vLLM's MoE layer does, it hides behind a custom op.
        @torch.library.custom_op("vllm::test_experts", mutates_args=())
        def experts_op(hidden: torch.Tensor) -> torch.Tensor:
            return self._layer(hidden).clone()

        experts_op.register_fake(torch.empty_like)
        self._compiled = torch.compile(lambda hidden: experts_op(hidden), fullgraph=True)  # noqa: PLW0108

    def __call__(self, hidden, step):
        self._step = step
        for _ in range(step.layers):
            torch._dynamo.maybe_mark_dynamic(hidden, 0)
            hidden = (self._compiled if step.how == "compiled" else self._layer)(hidden)
        return hidden

    def _layer(self, hidden):
        step, metadata = self._step, get_forward_context().dp_metadata
        routing = torch.zeros(len(hidden), 2), torch.zeros(len(hidden), 2, dtype=torch.int32)
        with metadata.sp_local_sizes(1):
            if kernel := self._kernels.get(step.backend):
                gathered = kernel._prepare(hidden, *routing, 4, None, False)[0]
                shared_experts = [None] * (len(inspect.signature(kernel._finalize).parameters) - 6)
                kernel._finalize(hidden.clone(), gathered, hidden, *routing, False, *shared_experts)
            else:
                gathered = get_ep_group().dispatch(hidden, *routing)[0]
                metadata.local_sizes = metadata.local_sizes[:: -1 if step.swaps_sizes else 1]
                get_ep_group().combine(gathered)
        return hidden
