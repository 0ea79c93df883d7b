"""The gradients of each chunk's queries, keys and gates, from what the backward's walks have left.

A program takes one part of the key's channels, for a team of heads in turn. So each sum is written once, and none
depends on the order of programs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from packattn.triton_kernels.compat.launcher import CachedKernel
from packattn.triton_kernels.linear.recurrence import (
    LEAST_LOG_DECAY,
    LEVELS,
    by_token,
    decay_to_middle,
    dot,
    find_decays,
    grid,
    load_beta,
    load_logs,
    pair_decays,
    pairs_at,
    sum_spans,
)
from packattn.triton_kernels.linear.tiles import (
    CHUNK,
    CHUNKS_IN_SLOT,
    COLUMNS,
    Chunk,
    Inputs,
    Results,
    Round,
    Scratch,
    channels_of,
    count_items,
    load_chunk,
    load_item,
    load_keys,
    load_state,
    load_values,
    store_gate,
    store_keys,
)
from packattn.triton_kernels.tiles import View, zeros


class Gradients(NamedTuple):
    query: View
    """With one head for each team, as `key` has."""
    key: View
    log_decay: Any
    """`[B, T, H, key parts]` unless it is by channel. `beta` always is."""
    beta: Any


class Sums(NamedTuple):
    """The gradients, as they are added up."""

    query: tl.tensor
    key: tl.tensor
    logs: tl.tensor
    beta: tl.tensor


@triton.jit
def _decayed(tile: tl.tensor, decay: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tile * (decay if V.by_channel else decay[:, None])


@triton.jit
def _by_decay(tile: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Sum the channels that share a decay."""
    return tile if V.by_channel else tl.sum(tile, 1)


@triton.jit
def _through_values(
    results: Results, chunk: Chunk, head: tl.tensor, block: tl.tensor, squares: tl.tuple, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tuple]:
    """Load a block of `dO`, `E` and `dV`, and add its part to `dO E^T` and `dV E^T`."""
    grad_weights, grad_system = squares
    upstream, written = (
        load_values(results.grad_out, chunk, head, block, V),
        load_values(results.written, chunk, head, block, V),
    )
    grad_values = upstream
    if V.delta:
        grad_values = load_values(results.grad_value, chunk, head, block, V)
        grad_system = dot(grad_values, written.T, grad_system)
    return upstream, written, grad_values, (dot(upstream, written.T, grad_weights), grad_system)


@triton.jit
def _through_states(
    inputs: Inputs,
    scratch: Scratch,
    results: Results,
    round: Round,
    chunk: Chunk,
    head: tl.tensor,
    channels: tl.tensor,
    operands: tl.tuple,
    sums: Sums,
    V: tl.constexpr,
) -> tuple[Sums, tl.tuple]:
    """Add what passes through the entering and the leaving state. Also return the squares of `_through_values`."""
    query, key, logs, beta = operands
    squares = zeros(CHUNK, CHUNK), zeros(CHUNK, CHUNK)
    as_query, as_reader, as_writer = zeros(CHUNK, V.key_part), zeros(CHUNK, V.key_part), zeros(CHUNK, V.key_part)
    whole = zeros(1, V.key_part) if V.by_channel else zeros(COLUMNS, 1)
    for block in range(V.value_blocks):
        upstream, written, grad_values, squares = _through_values(results, chunk, head, block, squares, V)
        state = load_state(scratch.states, round, chunk.source, head, block, channels, V)
        grad_state = load_state(scratch.grad_states, round, chunk.target, head, block, channels, V)
        as_query, as_writer = dot(upstream, state, as_query), dot(written, grad_state, as_writer)
        if V.delta:
            as_reader = dot(grad_values, state, as_reader)
        whole += tl.sum(state.to(tl.float32) * grad_state, 0 if V.by_channel else 1, keep_dims=True)

    decays = find_decays(logs, V)
    as_query = _decayed(as_query, decays.from_start * inputs.scale, V)
    as_reader, as_writer = _decayed(as_reader, decays.from_start, V), _decayed(as_writer, decays.to_end, V)
    since_start, until_end = _by_decay(as_query * query - as_reader * key, V), _by_decay(as_writer * key, V)
    # A log decay is a term of `from_start` at its own token and after it, and of `to_end` before it.
    row, column = grid()
    grad_logs = sum_spans(column >= row, since_start, V) + sum_spans(column < row, until_end * by_token(beta, V), V)
    grad_logs += (whole if V.by_channel else tl.sum(whole)) * decays.whole
    grad_beta = tl.sum(until_end, 1) if V.by_channel else until_end
    return Sums(
        sums.query + as_query, sums.key + (as_writer * beta[:, None] - as_reader), grad_logs, grad_beta
    ), squares


@triton.jit
def _through_pairs(
    operands: tl.tuple, grad_scores: tl.tensor, grad_overlaps: tl.tensor, sums: Sums, V: tl.constexpr
) -> Sums:
    """Add what passes through the pairs of the chunk's own tokens.

    A pair's decay spans the tokens after its earlier one, up to its later one. So its term joins a running sum, taken
    from the last token, at the later and leaves it at the earlier.
    """
    query, key, logs, beta = operands
    grad_query, grad_key, grad_logs, grad_beta = sums
    row, column = grid()
    if V.by_channel:
        own = tl.sum(tl.where(row == column, grad_scores, 0.0), 1)
        grad_query += (own * beta)[:, None] * key
        grad_key += (own * beta)[:, None] * query
        changes, as_writer = zeros(CHUNK, V.key_part), own[:, None] * query * key
        for level in range(LEVELS):
            decay, pairs = decay_to_middle(logs, level, V), pairs_at(level)
            decayed_query, decayed_key = (query * decay).to(key.dtype), (key * decay).to(key.dtype)
            # The later token's term must cancel the earlier one's, so both take the same rounded operands.
            by_query = tl.where(pairs, grad_scores * beta[None, :], 0.0).to(key.dtype)
            to_query, to_key = dot(by_query, decayed_key), dot(by_query.T, decayed_query)
            if V.delta:
                by_key = tl.where(pairs, grad_overlaps * beta[None, :], 0.0).to(key.dtype)
                to_key = dot(by_key + by_key.T, decayed_key, to_key)
                unscaled = dot(tl.where(pairs, grad_scores, 0.0).T, decayed_query)
                as_writer += dot(tl.where(pairs, grad_overlaps, 0.0).T, decayed_key, unscaled) * decayed_key
            grad_query += to_query * decay
            grad_key += to_key * decay
            changes += to_query * decayed_query + tl.where((row >> level) & 1 == 1, to_key, -to_key) * decayed_key
        grad_beta += tl.sum(as_writer, 1)
    else:
        decays = pair_decays(logs, V)
        by_query = grad_scores * decays
        terms = by_query * dot(query, key.T)
        by_query = (by_query * beta[None, :]).to(key.dtype)
        grad_query, grad_key = dot(by_query, key, grad_query), dot(by_query.T, query, grad_key)
        if V.delta:
            by_key = tl.where(column < row, grad_overlaps * decays, 0.0)
            terms += by_key * dot(key, key.T)
            by_key = (by_key * beta[None, :]).to(key.dtype)
            grad_key = dot(by_key + by_key.T, key, grad_key)
            grad_beta += tl.sum(terms, 0)
        terms = tl.where(column < row, terms * beta[None, :], 0.0)
        changes = tl.sum(terms, 1) - tl.sum(terms, 0)
    return Sums(grad_query, grad_key, grad_logs + sum_spans(column >= row, changes, V), grad_beta)


@triton.jit
def _store_gates(
    gradients: Gradients,
    round: Round,
    chunk: Chunk,
    head: tl.tensor,
    grad_logs: tl.tensor,
    grad_beta: tl.tensor,
    V: tl.constexpr,
) -> None:
    part = tl.program_id(1)
    store_gate(
        gradients.log_decay, round, chunk, head, channels_of(part, V.key_part) if V.by_channel else part, grad_logs, V
    )
    if V.delta:
        store_gate(gradients.beta, round, chunk, head, part, grad_beta, V)


@CachedKernel
@triton.jit(do_not_specialize=["first_head", "heads", "tokens"])
def gradients_kernel(
    inputs: Inputs,
    scratch: Scratch,
    results: Results,
    gradients: Gradients,
    first_head: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    V: tl.constexpr,
) -> None:
    round, channels = Round(first_head, heads, tokens), channels_of(tl.program_id(1), V.key_part)
    for index in tl.range(tl.program_id(0), count_items(inputs, round, V), tl.num_programs(0), disable_licm=True):
        item = load_item(inputs, round, index, V)
        if item.padded:
            store_keys(gradients.query, item.padding, item.first_head, channels, 0.0, V)
            store_keys(gradients.key, item.padding, item.first_head, channels, 0.0, V)
            for head in range(item.first_head, item.first_head + V.team):
                _store_gates(gradients, round, item.padding, head, 0.0, 0.0, V)

        for number in tl.range(item.first_chunk, item.end_chunk, CHUNKS_IN_SLOT, disable_licm=True):
            chunk = load_chunk(inputs, round, item.document, number, V)
            query = load_keys(inputs.query, chunk, item.first_head, channels, V)
            key = load_keys(inputs.key, chunk, item.first_head, channels, V)
            grad_query, grad_key = zeros(CHUNK, V.key_part), zeros(CHUNK, V.key_part)
            for head in tl.range(item.first_head, item.first_head + V.team, disable_licm=True):
                logs, beta = (
                    load_logs(inputs, round, chunk, head, channels, V),
                    load_beta(inputs, round, chunk, head, V),
                )
                operands, sums = (
                    (query, key, logs, beta),
                    Sums(grad_query, grad_key, tl.zeros_like(logs), tl.zeros_like(beta)),
                )
                if (chunk.source >= 0) | (chunk.target >= 0):
                    sums, squares = _through_states(
                        inputs, scratch, results, round, chunk, head, channels, operands, sums, V
                    )
                else:
                    squares = zeros(CHUNK, CHUNK), zeros(CHUNK, CHUNK)
                    for block in range(V.value_blocks):
                        squares = _through_values(results, chunk, head, block, squares, V)[3]
                sums = _through_pairs(operands, squares[0] * inputs.scale, -squares[1], sums, V)
                _store_gates(
                    gradients, round, chunk, head, tl.where(logs == LEAST_LOG_DECAY, 0.0, sums.logs), sums.beta, V
                )
                grad_query, grad_key = sums.query, sums.key
            store_keys(gradients.query, chunk, item.first_head, channels, grad_query, V)
            store_keys(gradients.key, chunk, item.first_head, channels, grad_key, V)
