"""What each chunk can find without its state: the weights `P` and the inverse `T`.

A document of one chunk has no state. So for such a one this kernel also does the walk's work, and stores neither.
"""

import triton
import triton.language as tl

from packattn.triton_kernels.compat.launcher import cached_kernel
from packattn.triton_kernels.linear.arguments import Inputs, Results, Round, Scratch
from packattn.triton_kernels.linear.chunks import Chunk, count_items, load_item, with_masks
from packattn.triton_kernels.linear.decays import (
    count_levels,
    decay_to_middle,
    grid,
    load_beta,
    load_logs,
    load_pair_decays,
    pairs_at,
    store_decayed,
)
from packattn.triton_kernels.linear.portable.inverse import invert, solve
from packattn.triton_kernels.linear.products import dot, rounded, transposed
from packattn.triton_kernels.linear.tiles import (
    channels_of,
    load_keys,
    load_values,
    store_square,
    store_values,
)
from packattn.triton_kernels.tiles import zeros


@triton.jit
def _load_both(inputs: Inputs, chunk: Chunk, head: tl.tensor, channels: tl.tensor, V: tl.constexpr) -> tl.tuple:
    return load_keys(inputs.query, chunk, head, channels, V), load_keys(inputs.key, chunk, head, channels, V)


@triton.jit
def _multiply_pairs(inputs: Inputs, chunk: Chunk, head: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The products of each query, and of each key, with the keys."""
    scores, overlaps = zeros(V.chunk, V.chunk), zeros(V.chunk, V.chunk)
    for part in range(V.key_parts):
        query, key = _load_both(inputs, chunk, head, channels_of(part, V.key_part), V)
        scores = dot(query, key.T, V, scores)
        if V.delta:
            overlaps = dot(key, key.T, V, overlaps)
    return scores, overlaps


@triton.jit
def _pairs_by_channel(
    inputs: Inputs,
    scratch: Scratch,
    round: Round,
    chunk: Chunk,
    head: tl.tensor,
    beta: tl.tensor,
    walked: tl.tensor,
    V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The decayed products of each query, and of each key, with the keys before it."""
    scores, overlaps = zeros(V.chunk, V.chunk), zeros(V.chunk, V.chunk)
    row, column = grid(V.chunk)
    for part in range(V.key_parts):
        channels = channels_of(part, V.key_part)
        logs = load_logs(inputs, round, chunk, head, channels, V)
        query, key = _load_both(inputs, chunk, head, channels, V)
        if walked:
            store_decayed(scratch, round, chunk, head, channels, (query, key, logs, beta, inputs.scale), V)
        scores += tl.where(row == column, tl.sum(query.to(tl.float32) * key, 1)[:, None], 0.0)
        for level in range(count_levels(chunk, 3, V)):
            decay, pairs = decay_to_middle(logs, level, V), pairs_at(level, row, column)
            decayed_key = rounded(key * decay, V)
            scores += tl.where(pairs, dot(query * decay, decayed_key.T, V), 0.0)
            if V.delta:
                overlaps += tl.where(pairs, dot(decayed_key, decayed_key.T, V), 0.0)
    return scores, overlaps


@triton.jit
def _finish_alone(
    inputs: Inputs,
    results: Results,
    chunk: Chunk,
    head: tl.tensor,
    weights: tl.tensor,
    inverse: tl.tuple,
    V: tl.constexpr,
) -> None:
    """Do the walks' work for a document of one chunk. Without the delta rule, `inverse` is None."""
    WIDTH: tl.constexpr = 32
    for block in range(tl.cdiv(V.value_size, WIDTH)):
        columns = channels_of(block, WIDTH)
        written = load_values(inputs.value, chunk, head, columns, V)
        if results.out is None:
            upstream = load_values(results.grad_out, chunk, head, columns, V)
        written = solve(written.T, transposed(inverse), V) if V.delta else written.T
        if results.out is not None:
            store_values(results.out, chunk, head, columns, dot(written, weights.T, V).T, V)
        else:
            grad_values = dot(upstream.T, weights, V)
            if V.delta:
                store_values(results.written, chunk, head, columns, written.T, V)
                grad_values = solve(grad_values, inverse, V)
            store_values(results.grad_value, chunk, head, columns, grad_values.T, V)


@triton.jit
def _prepare(
    inputs: Inputs,
    scratch: Scratch,
    results: Results,
    round: Round,
    chunk: Chunk,
    first_head: tl.tensor,
    walked: tl.tensor,
    V: tl.constexpr,
) -> None:
    if not V.by_channel:
        products = _multiply_pairs(inputs, chunk, first_head, V)
    for head in tl.range(first_head, first_head + V.team, disable_licm=True):
        beta = load_beta(inputs, round, chunk, head, V)
        factors = beta[None, :]
        if V.by_channel:
            scores, overlaps = _pairs_by_channel(inputs, scratch, round, chunk, head, beta, walked, V)
        else:
            scores, overlaps = products
            factors *= load_pair_decays(scratch, round, chunk, head, tl.arange(0, V.chunk), tl.arange(0, V.chunk))
        weights = rounded(scores * factors * inputs.scale, V)
        inverse = invert(overlaps * factors, chunk, V) if V.delta else None

        if V.states or walked:
            store_square(scratch.weights, round, chunk, head, (weights,), V)
            if V.delta:
                store_square(scratch.inverse, round, chunk, head, inverse, V)
        else:
            _finish_alone(inputs, results, chunk, head, weights, inverse, V)


@cached_kernel(triton.jit)
def prepare_kernel(
    inputs: Inputs,
    scratch: Scratch,
    results: Results,
    first_head: tl.int32,
    heads: tl.int32,
    tokens: tl.int32,
    edges: tl.int32,
    V: tl.constexpr,
) -> None:
    round = Round(first_head, heads, tokens, edges)
    for index in tl.range(tl.program_id(0), count_items(scratch, round, V.team), tl.num_programs(0), disable_licm=True):
        place, head, walked = load_item(scratch, round, index, V.team)
        _prepare(inputs, scratch, results, round, with_masks(inputs, round, place, V), head, walked, V)
