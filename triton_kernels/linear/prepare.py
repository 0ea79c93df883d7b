"""What each chunk can find without its state: the weights `P` and the inverse `T`.

A document of one chunk has no state. So for such a one this kernel also does the walk's work, and stores neither.
"""

import triton
import triton.language as tl

from packattn.triton_kernels.compat.launcher import CachedKernel
from packattn.triton_kernels.linear.recurrence import (
    LEVELS,
    decay_to_middle,
    dot,
    grid,
    invert,
    load_beta,
    load_logs,
    pair_decays,
    pairs_at,
    solve,
)
from packattn.triton_kernels.linear.tiles import (
    CHUNK,
    CHUNKS_IN_SLOT,
    Chunk,
    Inputs,
    Results,
    Round,
    Scratch,
    channels_of,
    chunks_of,
    clear_values,
    count_items,
    load_chunk,
    load_item,
    load_keys,
    load_values,
    store_square,
    store_values,
)
from packattn.triton_kernels.tiles import zeros


@triton.jit
def _multiply_pairs(
    inputs: Inputs, round: Round, chunk: Chunk, head: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The products of each query, and of each key, with the keys before it. A decay by channel is part of them."""
    scores, overlaps = zeros(CHUNK, CHUNK), zeros(CHUNK, CHUNK)
    for part in range(V.key_parts):
        channels = channels_of(part, V.key_part)
        query, key = load_keys(inputs.query, chunk, head, channels, V), load_keys(inputs.key, chunk, head, channels, V)
        if V.by_channel:
            row, column = grid()
            scores += tl.where(row == column, tl.sum(query.to(tl.float32) * key, 1)[:, None], 0.0)
            logs = load_logs(inputs, round, chunk, head, channels, V)
            for level in range(LEVELS):
                decay = decay_to_middle(logs, level, V)
                decayed_key = (key * decay).to(key.dtype)
                scores += tl.where(pairs_at(level), dot(query * decay, decayed_key.T), 0.0)
                if V.delta:
                    overlaps += tl.where(pairs_at(level), dot(decayed_key, decayed_key.T), 0.0)
        else:
            scores = dot(query, key.T, scores)
            if V.delta:
                overlaps = dot(key, key.T, overlaps)
    return scores, overlaps


@triton.jit
def _finish_alone(
    inputs: Inputs,
    results: Results,
    chunk: Chunk,
    head: tl.tensor,
    weights: tl.tensor,
    inverse: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Do the walks' work for a document of one chunk. Without the delta rule, `inverse` is None."""
    for block in range(V.value_blocks):
        written = load_values(inputs.value, chunk, head, block, V).T
        if V.delta:
            written = solve(written, inverse.T, V)
        if results.out is not None:
            store_values(results.out, chunk, head, block, dot(written, weights.T).T, V)
        else:
            grad_values = dot(load_values(results.grad_out, chunk, head, block, V).T, weights)
            if V.delta:
                store_values(results.written, chunk, head, block, written.T, V)
                grad_values = solve(grad_values, inverse, V)
            store_values(results.grad_value, chunk, head, block, grad_values.T, V)


@CachedKernel
@triton.jit(do_not_specialize=["first_head", "heads", "tokens"])
def prepare_kernel(
    inputs: Inputs,
    scratch: Scratch,
    results: Results,
    first_head: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    V: tl.constexpr,
) -> None:
    round = Round(first_head, heads, tokens)
    for index in tl.range(tl.program_id(0), count_items(inputs, round, V), tl.num_programs(0), disable_licm=True):
        item = load_item(inputs, round, index, V)
        if item.padded:
            for head in range(item.first_head, item.first_head + V.team):
                clear_values(results.grad_value if results.out is None else results.out, item.padding, head, V)

        first, end = chunks_of(inputs, item.document, V)
        for number in tl.range(item.first_chunk, item.end_chunk, CHUNKS_IN_SLOT, disable_licm=True):
            chunk = load_chunk(inputs, round, item.document, number, V)
            if not V.by_channel:
                products = _multiply_pairs(inputs, round, chunk, item.first_head, V)
            for head in tl.range(item.first_head, item.first_head + V.team, disable_licm=True):
                factors = load_beta(inputs, round, chunk, head, V)[None, :]
                if V.by_channel:
                    scores, overlaps = _multiply_pairs(inputs, round, chunk, head, V)
                else:
                    scores, overlaps = products
                    factors *= pair_decays(load_logs(inputs, round, chunk, head, None, V), V)
                weights = (scores * factors * inputs.scale).to(inputs.key.data.dtype.element_ty)
                inverse = invert(overlaps * factors, V) if V.delta else None

                if end - first == 1:
                    _finish_alone(inputs, results, chunk, head, weights, inverse, V)
                else:
                    store_square(scratch.weights, round, chunk, head, weights)
                    if V.delta:
                        store_square(scratch.inverse, round, chunk, head, inverse)
