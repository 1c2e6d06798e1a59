"""The C++ functions that vLLM's CPU runner calls, in torch. They serve greedy, causal decoding of short texts."""

from itertools import pairwise

import torch

_REPLACEMENTS = []


def install():
    from vllm import _cpu_ops
    from vllm.model_executor.models import registry

    vars(_cpu_ops).update({function.__name__: function for function in _REPLACEMENTS})
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.static_scaled_fp8_quant = lambda out, x, scale, _: out.copy_((x.float() / scale).clamp(-448, 448))
    # That keeps CUDA out of the first process, at the price of importing everything again.
    registry._run_in_subprocess = lambda inspect: inspect()


def _requests(states, starts):
    """Each request's row in the runner's state, and its rows in the batch."""
    return zip(states.tolist(), (slice(*ends) for ends in pairwise(starts.tolist())), strict=False)


def _lengths(states, starts):
    return starts[: len(states) + 1].diff()


@_REPLACEMENTS.append
def gather_block_table_cpu(table, out, states, *_):
    out[: len(states)] = table[states]


@_REPLACEMENTS.append
def compute_slot_mapping_cpu(table, out, states, starts, positions, block_size, _, padding):
    owners = states.repeat_interleave(_lengths(states, starts))
    live = positions[: len(owners)]
    out[: len(owners)] = table[owners, live // block_size] * block_size + live % block_size
    out[len(owners) :] = padding


@_REPLACEMENTS.append
def prepare_prefill_inputs_cpu(ids, _, states, starts, texts, prompt_lengths, computed):
    for state, rows in _requests(states, starts):
        if computed[state] < prompt_lengths[state]:
            ids[rows] = texts[state, computed[state] :][: rows.stop - rows.start]


@_REPLACEMENTS.append
def prepare_pos_seq_lens_cpu(states, starts, computed, positions, lengths):
    lengths[len(states) :] = 0
    lengths[: len(states)] = computed[states] + _lengths(states, starts)
    for (state, rows), length in zip(_requests(states, starts), lengths.tolist(), strict=False):
        positions[rows] = torch.arange(int(computed[state]), length)


@_REPLACEMENTS.append
def combine_sampled_and_draft_tokens_cpu(ids, states, sampled, starts, lengths, prompt_lengths, *_):
    lasts, decoding = starts[1 : len(states) + 1].long() - 1, lengths[: len(states)] > prompt_lengths[states]
    ids[lasts[decoding]] = sampled.flatten()[states[decoding]].to(ids.dtype)
    return lasts


@_REPLACEMENTS.append
def post_update_cpu(states, computed, last, _, sampled, counts, __, starts, texts, totals):
    computed[states] += _lengths(states, starts)
    grown, tokens = states[counts > 0], sampled[counts > 0, 0]
    last.view(-1)[grown], texts[grown, totals[grown]] = tokens.to(last.dtype), tokens.to(texts.dtype)
    totals[grown] += 1


@_REPLACEMENTS.append
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@_REPLACEMENTS.append
def cpu_attn_get_scheduler_metadata(**_):
    pass


@_REPLACEMENTS.append
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    rows = (slots >= 0).nonzero()[:, 0]
    for new, cache in (key, key_cache), (value, value_cache):
        cache[slots[rows] // cache.size(2), :, slots[rows] % cache.size(2)] = new[rows]


@_REPLACEMENTS.append
def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, **rest):
    for request, rows in _requests(torch.arange(len(seq_lens)), query_start_loc):
        length, blocks = int(seq_lens[request]), rest["block_table"][request].long()
        keys, values = (
            cache[blocks].movedim(2, 1).flatten(0, 1)[:length].repeat_interleave(query.size(1) // cache.size(1), 1)
            for cache in (key_cache, value_cache)
        )
        scores = scale * torch.einsum("qhd,khd->hqk", query[rows].float(), keys.float())
        future = torch.arange(length) > torch.arange(length - scores.size(1), length)[:, None]
        sinks = torch.full((len(scores),), -torch.inf) if rest["s_aux"] is None else rest["s_aux"].float()
        scores = torch.cat(
            [scores.masked_fill(future, -torch.inf), sinks.view(-1, 1, 1).expand_as(scores[..., :1])], -1
        )
        output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], values.float())
