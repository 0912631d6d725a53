"""The C++ kernels of vLLM's CPU model runner, which the official (CUDA) wheel does not ship.

Attention and experts pass their input through, and sampling is greedy.
"""

import torch


def _requests(slots, starts):
    """Each request's position in the batch, its slot in the runner's tables, and its range of tokens."""
    bounds = starts.tolist()
    return [(position, slot, bounds[position], bounds[position + 1]) for position, slot in enumerate(slots.tolist())]


def _copy_prompts(input_ids, _next_tokens, slots, starts, tokens, prompt_lengths, computed):
    for _, slot, start, end in _requests(slots, starts):
        done = int(computed[slot])
        if done < prompt_lengths[slot]:
            input_ids[start:end] = tokens[slot, done : done + end - start]


def _fill_positions(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for position, slot, start, end in _requests(slots, starts):
        done = int(computed[slot])
        lengths[position] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


def _feed_sampled(input_ids, slots, last_sampled, starts, lengths, prompt_lengths, *_):
    for position, slot, _start, end in _requests(slots, starts):
        if lengths[position] > prompt_lengths[slot]:
            input_ids[end - 1] = int(last_sampled[slot])
    return starts[1 : len(slots) + 1].long() - 1


def _store_sampled(slots, computed, last_sampled, _bins, sampled, counts, rejected, starts, tokens, totals):
    for position, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        if count := int(counts[position]):
            total = int(totals[slot])
            last_sampled[slot] = sampled[position, count - 1]
            tokens[slot, total : total + count] = sampled[position, :count]
            totals[slot] = total + count
        scheduled = 0 if starts is None else int(starts[position + 1] - starts[position])
        computed[slot] += scheduled - int(rejected[position])


def _next_prompt_tokens(count, starts, slots, computed, tokens):
    found = torch.zeros(count, dtype=torch.int64)
    for _, slot, start, end in _requests(slots, starts):
        following = tokens[slot, int(computed[slot]) + 1 :][: end - start]
        found[start : start + len(following)] = following
    return found


def _nothing(*args, **kwargs):
    return None


_KERNELS = {
    "prepare_prefill_inputs_cpu": _copy_prompts,
    "prepare_pos_seq_lens_cpu": _fill_positions,
    "combine_sampled_and_draft_tokens_cpu": _feed_sampled,
    "post_update_cpu": _store_sampled,
    "gumbel_sample_cpu": lambda logits, *_: logits.argmax(-1),
    "cpu_attention_with_kv_cache": lambda query, output, **_: output.copy_(query),
    "cpu_prepack_moe_weight": lambda weight, _: weight,
    "cpu_fused_moe": lambda output, hidden, *_, **__: output.copy_(hidden),
    "get_prompt_logprobs_token_ids_cpu": _next_prompt_tokens,
    "apply_logit_bias_cpu": _nothing,
    "cpu_topk_sampling": _nothing,
    "cpu_topp_sampling": _nothing,
    "cpu_topk_topp_sampling": _nothing,
    "gather_block_table_cpu": _nothing,
    "compute_slot_mapping_cpu": _nothing,
    "cpu_attn_reshape_and_cache": _nothing,
    "cpu_attn_get_scheduler_metadata": _nothing,
}


def install():
    from vllm import _cpu_ops
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)  # x86 would demand triton-cpu
    torch.ops._C.init_cpu_memory_env = _nothing
    for name, kernel in _KERNELS.items():
        setattr(_cpu_ops, name, kernel)
