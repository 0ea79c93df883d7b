"""The gradients of each chunk's queries, keys and gates, from what the backward's walks have left.

A program takes one part of the key's channels, for a team of heads in turn. So each sum is written once, and none
depends on the order of programs.

A log decay is a term of every decay that spans its token. A pair's decay spans the tokens after its earlier one, up to
its later one.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

from packattn.triton_kernels.compat.launcher import cached_kernel
from packattn.triton_kernels.linear.arguments import Gradients, Inputs, Results, Round, Scratch
from packattn.triton_kernels.linear.chunks import Chunk, count_items, load_item, with_masks
from packattn.triton_kernels.linear.decays import (
    LEAST_LOG_DECAY,
    Decays,
    count_levels,
    decay_to_middle,
    decays_by_channel,
    decays_of,
    grid,
    load_beta,
    load_logs,
    load_pair_decays,
    load_running,
    pairs_at,
    sum_spans,
)
from packattn.triton_kernels.linear.products import dot, rounded
from packattn.triton_kernels.linear.tiles import (
    channels_of,
    load_keys,
    load_state,
    load_values,
    store_gates,
    store_keys,
)
from packattn.triton_kernels.tiles import View, zeros

# A tile of values or of a state if that is one block, and otherwise where to find its blocks.
Held: TypeAlias = tl.core.base_value


class Operands(NamedTuple):
    """One head's chunk, and a part of its channels."""

    round: Round
    chunk: Chunk
    head: tl.tensor
    channels: tl.tensor
    query: tl.tensor
    key: tl.tensor
    beta: tl.tensor
    scale: tl.tensor


class Sums(NamedTuple):
    """The gradients, as they are added up."""

    query: tl.tensor
    key: tl.tensor
    logs: tl.tensor
    beta: tl.tensor


# Products that sum over the value columns


@triton.jit
def _hold(view: View, of: Operands, V: tl.constexpr) -> Held:
    """A head's rows of `dO`, `E` or `dV`: the tile itself if it is one block, and otherwise where to find them."""
    return load_values(view, of.chunk, of.head, channels_of(0, V.columns), V) if V.value_blocks == 1 else view


@triton.jit
def _block_of(rows: Held, of: Operands, block: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return rows if V.value_blocks == 1 else load_values(rows, of.chunk, of.head, channels_of(block, V.columns), V)


@triton.jit
def _times_rows(left: Held, right: Held, of: Operands, V: tl.constexpr) -> tl.tensor:
    total = zeros(V.chunk, V.chunk)
    for block in range(V.value_blocks):
        total = dot(_block_of(left, of, block, V), _block_of(right, of, block, V).T, V, total)
    return total


@triton.jit
def _hold_state(data: tl.tensor, number: tl.tensor, of: Operands, V: tl.constexpr) -> Held:
    return load_state(data, of.round, number, of.head, 0, of.channels, V) if V.value_blocks == 1 else (data, number)


@triton.jit
def _block_of_state(state: Held, of: Operands, block: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return state if V.value_blocks == 1 else load_state(state[0], of.round, state[1], of.head, block, of.channels, V)


@triton.jit
def _times_state(rows: Held, state: Held, decay: tl.tensor, of: Operands, V: tl.constexpr) -> tl.tensor:
    total = zeros(V.chunk, V.key_part)
    for block in range(V.value_blocks):
        total = dot(_block_of(rows, of, block, V), _block_of_state(state, of, block, V), V, total)
    return total * (decay if V.by_channel else decay[:, None])


@triton.jit
def _match_states(state: Held, grad_state: Held, of: Operands, V: tl.constexpr) -> tl.tensor:
    """For each channel, the sum of a state times a gradient. It is a diagonal, so that neither need be in registers."""
    total = zeros(V.key_part, V.key_part)
    for block in range(V.value_blocks):
        total = dot(_block_of_state(state, of, block, V).T, _block_of_state(grad_state, of, block, V), V, total)
    row, column = grid(V.key_part)
    return tl.sum(tl.where(row == column, total, 0.0), 1)


# The chunk's own pairs


@triton.jit
def _through_pairs(rows: tl.tuple, decays: tl.tensor, of: Operands, sums: tl.tuple, V: tl.constexpr) -> Sums:
    upstream, written, grad_values = rows
    grad_query, grad_key = sums
    row, column = grid(V.chunk)
    by_query = _times_rows(upstream, written, of, V) * of.scale * decays
    terms = by_query * dot(of.query, of.key.T, V)
    by_query = rounded(by_query * of.beta[None, :], V)
    grad_query, grad_key = dot(by_query, of.key, V, grad_query), dot(by_query.T, of.query, V, grad_key)
    if V.delta:
        by_key = tl.where(column < row, -_times_rows(grad_values, written, of, V) * decays, 0.0)
        terms += by_key * dot(of.key, of.key.T, V)
        by_key = rounded(by_key * of.beta[None, :], V)
        grad_key = dot(by_key.T, of.key, V, dot(by_key, of.key, V, grad_key))
    # For each earlier token, the sum of its terms from each row's token on.
    onward = sum_spans(column >= row, terms, V)
    grad_logs = tl.sum(tl.where(column < row, onward * of.beta[None, :], 0.0), 1)
    return Sums(grad_query, grad_key, grad_logs, tl.sum(tl.where(column == row, onward, 0.0), 1))


@triton.jit
def _through_pairs_by_channel(rows: tl.tuple, logs: tl.tensor, of: Operands, sums: tl.tuple, V: tl.constexpr) -> Sums:
    """A pair's term joins a running sum, taken from the end, at its later token, and leaves it at its earlier."""
    upstream, written, grad_values = rows
    grad_query, grad_key = sums
    query, key, beta = of.query, of.key, of.beta
    row, column = grid(V.chunk)
    grad_scores = _times_rows(upstream, written, of, V) * of.scale
    if V.delta:
        grad_overlaps = -_times_rows(grad_values, written, of, V)
    own = tl.sum(tl.where(row == column, grad_scores, 0.0), 1)
    grad_query += (own * beta)[:, None] * key
    grad_key += (own * beta)[:, None] * query
    changes, as_writer = zeros(V.chunk, V.key_part), own[:, None] * query * key
    for level in range(count_levels(of.chunk, 3, V)):
        decay, pairs = decay_to_middle(logs, level, V), pairs_at(level, row, column)
        decayed_query, decayed_key = rounded(query * decay, V), rounded(key * decay, V)
        # The later token's term must cancel the earlier one's, so both take the same rounded operands.
        by_query = rounded(tl.where(pairs, grad_scores * beta[None, :], 0.0), V)
        to_query, to_key = dot(by_query, decayed_key, V), dot(by_query.T, decayed_query, V)
        if V.delta:
            by_key = rounded(tl.where(pairs, grad_overlaps * beta[None, :], 0.0), V)
            to_key = dot(by_key + by_key.T, decayed_key, V, to_key)
            unscaled = dot(tl.where(pairs, grad_scores, 0.0).T, decayed_query, V)
            as_writer += dot(tl.where(pairs, grad_overlaps, 0.0).T, decayed_key, V, unscaled) * decayed_key
        grad_query += to_query * decay
        grad_key += to_key * decay
        changes += to_query * decayed_query + tl.where((row >> level) & 1 == 1, to_key, -to_key) * decayed_key
    return Sums(grad_query, grad_key, sum_spans(column >= row, changes, V), tl.sum(as_writer, 1))


# The entering and the leaving state


@triton.jit
def _by_decay(tile: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Sum the channels that share a decay."""
    return tile if V.by_channel else tl.sum(tile, 1)


@triton.jit
def _through_states(
    scratch: Scratch, rows: tl.tuple, decays: Decays, of: Operands, sums: Sums, V: tl.constexpr
) -> Sums:
    upstream, written, grad_values = rows
    grad_query, grad_key, grad_logs, grad_beta = sums
    state = _hold_state(scratch.states, of.chunk.source, of, V)
    grad_state = _hold_state(scratch.grad_states, of.chunk.target, of, V)
    found = _times_state(upstream, state, decays.from_start * of.scale, of, V)
    grad_query += found
    since_start = _by_decay(found * of.query, V)
    if V.delta:
        found = _times_state(grad_values, state, decays.from_start, of, V)
        grad_key -= found
        since_start -= _by_decay(found * of.key, V)

    found = _times_state(written, grad_state, decays.to_end, of, V)
    grad_key += found * of.beta[:, None]
    until_end, whole = _by_decay(found * of.key, V), _match_states(state, grad_state, of, V)
    # A log decay is a term of `from_start` at its own token and after it, and of `to_end` before it.
    row, column = grid(V.chunk)
    if V.by_channel:
        grad_logs += sum_spans(column >= row, since_start, V) + sum_spans(column < row, until_end * of.beta[:, None], V)
        return Sums(grad_query, grad_key, grad_logs + whole[None, :] * decays.whole, grad_beta + tl.sum(until_end, 1))
    else:
        grad_logs += tl.sum(tl.where(column >= row, since_start[None, :], (until_end * of.beta)[None, :]), 1)
        return Sums(grad_query, grad_key, grad_logs + tl.sum(whole) * decays.whole, grad_beta + until_end)


# The kernel


@triton.jit
def _differentiate_head(
    inputs: Inputs, scratch: Scratch, results: Results, of: Operands, team: tl.tuple, V: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """Add to the team's gradients of the queries and keys, and return those and the gradients of the gates."""
    logs = load_logs(inputs, of.round, of.chunk, of.head, of.channels, V)
    upstream, written = _hold(results.grad_out, of, V), _hold(results.written, of, V)
    rows = upstream, written, _hold(results.grad_value, of, V) if V.delta else upstream
    if V.by_channel:
        sums = _through_pairs_by_channel(rows, logs, of, team, V)
    else:
        tokens = tl.arange(0, V.chunk)
        sums = _through_pairs(rows, load_pair_decays(scratch, of.round, of.chunk, of.head, tokens, tokens), of, team, V)
    if (of.chunk.source >= 0) | (of.chunk.target >= 0):
        if V.by_channel:
            decays = decays_by_channel(logs, V)
        else:
            running = load_running(scratch, of.round, of.chunk, of.head, tokens)
            totals = load_running(scratch, of.round, of.chunk, of.head, of.chunk.length - 1)
            decays = decays_of(running, totals, of.chunk.inside)
        sums = _through_states(scratch, rows, decays, of, sums, V)
    return (sums.query, sums.key), (tl.where(logs == LEAST_LOG_DECAY, 0.0, sums.logs), sums.beta)


@cached_kernel(triton.jit)
def gradients_kernel(
    inputs: Inputs,
    scratch: Scratch,
    results: Results,
    gradients: Gradients,
    first_head: tl.int32,
    heads: tl.int32,
    tokens: tl.int32,
    edges: tl.int32,
    V: tl.constexpr,
) -> None:
    """The parts of an item are neighbours in the grid, so that they find its values in L2."""
    round, part = Round(first_head, heads, tokens, edges), tl.program_id(0)
    channels = channels_of(part, V.key_part)
    for index in tl.range(tl.program_id(1), count_items(scratch, round, V.team), tl.num_programs(1), disable_licm=True):
        item = load_item(scratch, round, index, V.team)
        chunk = with_masks(inputs, round, item.chunk, V)
        query = load_keys(inputs.query, chunk, item.first_head, channels, V)
        key = load_keys(inputs.key, chunk, item.first_head, channels, V)
        team = zeros(V.chunk, V.key_part), zeros(V.chunk, V.key_part)
        for head in tl.range(item.first_head, item.first_head + V.team, disable_licm=True):
            beta = load_beta(inputs, round, chunk, head, V)
            of = Operands(round, chunk, head, channels, query, key, beta, inputs.scale)
            team, gates = _differentiate_head(inputs, scratch, results, of, team, V)
            store_gates(gradients, round, chunk, head, part, gates, V)
        store_keys(gradients.query, chunk, item.first_head, channels, team[0], V)
        store_keys(gradients.key, chunk, item.first_head, channels, team[1], V)
