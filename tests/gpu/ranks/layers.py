"""A layer that all-reduces, in a file of its own as vLLM's linear layers are."""

from vllm.distributed import tensor_model_parallel_all_reduce


def row_parallel(hidden, weight, is_strided=False):
    partial = hidden @ weight
    return tensor_model_parallel_all_reduce(partial.repeat_interleave(2, 1)[:, ::2] if is_strided else partial)
