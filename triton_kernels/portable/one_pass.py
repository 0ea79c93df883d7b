"""The portable backward for short documents.

A short document is one key tile. So its softmax and each row's sum of `P * dP` are formed in place, neither the output
nor the lse is read, and each gradient is written once.
"""

import triton
import triton.language as tl

from packattn.triton_kernels.compat.launcher import CachedKernel
from packattn.triton_kernels.plan.slots import load_slot, slots_over
from packattn.triton_kernels.tiles import (
    Backward,
    Inputs,
    key_rows,
    load_tile,
    multiply,
    query_rows,
    row_offsets,
    store_tile,
)
from packattn.triton_kernels.weights import (
    drop,
    finish_delta,
    less_alibi,
    load_alibi,
    score,
    softmax,
    survivors,
    within,
)


@CachedKernel
@triton.jit(do_not_specialize=["query_tokens", "key_tokens"])
def one_pass_kernel(
    inputs: Inputs,
    backward: Backward,
    query_tokens: tl.tensor,
    key_tokens: tl.tensor,
    V: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    first_item, items = slots_over(inputs.slots, KEYS) * V.key_heads, slots_over(inputs.slots, 0) * V.key_heads
    for item in range(first_item + tl.program_id(0), items, tl.num_programs(0)):
        slot, key_head = load_slot(inputs.slots, item // V.key_heads), item % V.key_heads
        keys = key_rows(inputs.key_spans, key_tokens, slot, key_head, slot.key_begin, KEYS)
        key, value = load_tile(inputs.key, keys, V, False), load_tile(inputs.value, keys, V, True)
        grad_key, grad_value = tl.zeros(key.shape, tl.float32), tl.zeros(value.shape, tl.float32)
        for first_row in range(0, (slot.query_end - slot.query_begin) * V.group, ROWS):
            queries = query_rows(inputs.query_spans, query_tokens, slot, key_head, first_row, V, ROWS)
            query, grad_out = load_tile(inputs.query, queries, V, False), load_tile(backward.grad_out, queries, V, True)
            scores, slope = score(multiply(query, key.T, V), inputs.scale, inputs.softcap, V)
            scores = less_alibi(scores, load_alibi(inputs, query_tokens, slot, queries, V), keys, V, False)
            weights = softmax(scores, within(queries, keys), inputs.sinks, queries)
            kept = survivors(inputs, queries, keys, V, False)
            grad_weights = drop(inputs, multiply(grad_out, value.T, V), kept, V)
            offsets = row_offsets(queries, query_tokens, V)
            delta = finish_delta(tl.sum(weights * grad_weights, 1), queries, offsets, backward.grad_lse, backward.delta)
            grad_scores = (weights * slope * (grad_weights - delta[:, None])).to(key.dtype)
            grad_value = multiply(drop(inputs, weights, kept, V).to(key.dtype).T, grad_out, V, grad_value)
            grad_key = multiply(grad_scores.T, query, V, grad_key)
            store_tile(backward.grad_query, queries, multiply(grad_scores, key, V) * inputs.scale, V, False)
        store_tile(backward.grad_key, keys, grad_key * inputs.scale, V, False)
        store_tile(backward.grad_value, keys, grad_value, V, True)
