"""The decays over spans of a chunk's tokens.

A plain difference of two running sums would lose a small decay after a large one, and would be NaN after -inf. So with
one decay a token the running sums have two parts, of which the coarse one is exact. With a decay by channel, each span
has a sum of its own.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from packattn.triton_kernels.linear.arguments import Inputs, Round, Scratch
from packattn.triton_kernels.linear.chunks import Chunk, Place
from packattn.triton_kernels.linear.products import fine_dot, terms_of
from packattn.triton_kernels.linear.tiles import channels_of, first_row, load_gate, load_keys, scratch_rows

# Stands in for -inf. It makes a span's decay 0 in float32 even if each other token of the chunk has a log decay of 88,
# the most that does not overflow.
LEAST_LOG_DECAY = tl.constexpr(-8192.0)
LOG2_E = tl.constexpr(math.log2(math.e))
# Adding this and taking it away leaves a multiple of 1/16. A chunk's sum of those fits float32's 24 bits.
COARSENER = tl.constexpr(1.5 * 2**19)
# The rows of the scratch's decays: `from_start`, `to_end` times `beta`, the two of `Running`, and `beta`. Under
# `normalize`, the tuned `prepare` adds the factors that give the query and the key unit length.
FROM_START, TO_END, COARSE, FINE, BETA, QUERY_FACTOR, KEY_FACTOR, STORED = (tl.constexpr(index) for index in range(8))


class Decays(NamedTuple):
    """Each is a number for each token, or for each token and channel."""

    from_start: tl.tensor
    """What is left of the entering state at each token."""
    to_end: tl.tensor
    """What is left of each token at the chunk's end."""
    whole: tl.tensor
    """What is left of the entering state at the chunk's end: one number, or a row of them."""


class Decayed(NamedTuple):
    """What a walk takes. Each of the first three is a tile and, unless it has it already, each row's factor."""

    query: tl.tuple
    """Times `from_start` and the scale."""
    reader: tl.tuple
    """The keys times `from_start`."""
    writer: tl.tuple
    """The keys times `to_end` and `beta`."""
    whole: tl.tensor


class Running(NamedTuple):
    """The base-2 logarithm of the decay from the chunk's start to each token, as a sum of two parts."""

    coarse: tl.tensor
    fine: tl.tensor


@triton.jit
def grid(SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows and the columns of a square."""
    return tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]


@triton.jit
def load_logs(
    inputs: Inputs, round: Round, chunk: Chunk, head: tl.tensor, channels: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    logs = load_gate(inputs.log_decay, round, chunk, head, channels if V.by_channel else None, V)
    return tl.maximum(logs, LEAST_LOG_DECAY, tl.PropagateNan.ALL)


@triton.jit
def load_beta(inputs: Inputs, round: Round, chunk: Chunk, head: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Without the delta rule, a key is written whole."""
    return (
        load_gate(inputs.beta, round, chunk, head, None, V)
        if V.delta
        else tl.full([tl.constexpr(V.chunk)], 1.0, tl.float32)
    )


# One decay a token


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a + c, b + d


@triton.jit
def _between(later: Running, earlier: Running) -> tl.tensor:
    return tl.exp2((later.coarse - earlier.coarse) + (later.fine - earlier.fine))


@triton.jit
def decays_of(running: Running, totals: Running, inside: tl.tensor) -> Decays:
    from_start = tl.where(inside, tl.exp2(running.coarse + running.fine), 0.0)
    to_end = tl.where(inside, _between(totals, running), 0.0)
    return Decays(from_start, to_end, tl.exp2(totals.coarse + totals.fine))


@triton.jit
def stored(scratch: Scratch, round: Round, chunk: Place, head: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return scratch.decays + first_row(round, chunk, head, KIND, STORED)


@triton.jit
def store_decays(
    inputs: Inputs, scratch: Scratch, round: Round, chunk: Chunk, heads: tl.tensor, V: tl.constexpr
) -> None:
    """For a column of heads."""
    logs, beta = load_logs(inputs, round, chunk, heads, None, V) * LOG2_E, load_beta(inputs, round, chunk, heads, V)
    coarse = (logs + COARSENER) - COARSENER
    parts = coarse, logs - coarse
    running, totals = tl.associative_scan(parts, 1, _add_pairs), tl.reduce(parts, 1, _add_pairs, keep_dims=True)
    decays = decays_of(Running(running[0], running[1]), Running(totals[0], totals[1]), chunk.inside)
    rows = decays.from_start, decays.to_end * beta, running[0], running[1], beta
    for kind in tl.static_range(len(rows)):
        tl.store(stored(scratch, round, chunk, heads, kind) + tl.arange(0, V.chunk), rows[kind], chunk.inside)


@triton.jit
def load_running(scratch: Scratch, round: Round, chunk: Place, head: tl.tensor, tokens: tl.tensor) -> Running:
    """Past the chunk's end the sums are anything, and the scratch has room. The last token's are the totals."""
    coarse, fine = stored(scratch, round, chunk, head, COARSE), stored(scratch, round, chunk, head, FINE)
    return Running(tl.load(coarse + tokens), tl.load(fine + tokens))


@triton.jit
def load_stored(
    scratch: Scratch, round: Round, chunk: Place, head: tl.tensor, tokens: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    return tl.load(stored(scratch, round, chunk, head, KIND) + tokens, tokens < chunk.length, 0.0)


@triton.jit
def load_whole(scratch: Scratch, round: Round, chunk: Place, head: tl.tensor) -> tl.tensor:
    return tl.load(stored(scratch, round, chunk, head, FROM_START) + chunk.length - 1)


@triton.jit
def pair_decays(later: Running, earlier: Running, rows: tl.tensor, columns: tl.tensor, chunk: Place) -> tl.tensor:
    """`D`: what is left of each column's token at each row's. Zero above the diagonal, and past the chunk's end."""
    later = Running(later.coarse[:, None], later.fine[:, None])
    earlier = Running(earlier.coarse[None, :], earlier.fine[None, :])
    return tl.where(columns[None, :] <= tl.where(rows < chunk.length, rows, -1)[:, None], _between(later, earlier), 0.0)


@triton.jit
def load_pair_decays(
    scratch: Scratch, round: Round, chunk: Place, head: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    later, earlier = load_running(scratch, round, chunk, head, rows), load_running(scratch, round, chunk, head, columns)
    return pair_decays(later, earlier, rows, columns, chunk)


# A decay by channel


@triton.jit
def sum_spans(spans: tl.tensor, terms: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """For each row of a mask, the sum of the rows that it selects."""
    return fine_dot((spans.to(tl.float32 if V.exact else tl.bfloat16),), terms_of(terms, V))


@triton.jit
def _decay_over(spans: tl.tensor, logs: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Beside 16-bit inputs each term is two float16 parts. With one, terms of both signs would leave a large error."""
    if V.exact:
        return tl.exp(sum_spans(spans, logs, V))
    else:
        high = logs.to(tl.float16)
        return tl.exp(fine_dot((spans.to(tl.float16),), (high, (logs - high).to(tl.float16))))


@triton.jit
def decays_by_channel(logs: tl.tensor, V: tl.constexpr) -> Decays:
    row, column = grid(V.chunk)
    whole = tl.exp(tl.sum(logs, 0, keep_dims=True))
    return Decays(_decay_over(column <= row, logs, V), _decay_over(column > row, logs, V), whole)


@triton.jit
def pairs_at(level: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The pairs whose later token is in the upper half of a block of `2 << level`, and whose earlier is in the lower.

    Each pair below the diagonal is at one level.
    """
    return ((row ^ column) >> level == 1) & (row > column)


@triton.jit
def count_levels(chunk: Chunk, FIRST: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """The levels that hold the chunk's pairs, and at least the `FIRST`."""
    levels = FIRST
    for level in tl.static_range(FIRST, tl.constexpr(V.levels)):
        levels += (chunk.length > 1 << level).to(tl.int32)
    return levels


@triton.jit
def decay_to_middle(logs: tl.tensor, level: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The decay between each token and the middle of its block of `2 << level`.

    The decay of a pair at that level is the product of its two tokens' own, and neither is a quotient.
    """
    row, column = grid(V.chunk)
    upper = (row >> level) & 1 == 1
    return _decay_over(((row ^ column) >> level == 0) & (upper == (column <= row)), logs, V)


@triton.jit
def store_decayed(
    scratch: Scratch,
    round: Round,
    chunk: Chunk,
    head: tl.tensor,
    channels: tl.tensor,
    operands: tl.tuple,
    V: tl.constexpr,
) -> None:
    query, key, logs, beta, scale = operands
    decays = decays_by_channel(logs, V)
    tiles = query * (decays.from_start * scale), key * decays.from_start, key * (decays.to_end * beta[:, None])
    for kind in tl.static_range(len(tiles)):
        row = first_row(round, chunk, head, kind, len(tiles))
        tl.store(scratch_rows(scratch.decayed, row, channels, V.key_block, V), tiles[kind], chunk.inside[:, None])
    tl.store(scratch.decays + first_row(round, chunk, head, 0, 1) * V.key_block + channels[None, :], decays.whole)


# Either kind


@triton.jit
def load_decayed(
    inputs: Inputs, scratch: Scratch, round: Round, chunk: Chunk, head: tl.tensor, V: tl.constexpr
) -> Decayed:
    channels = channels_of(0, V.key_block)
    if V.by_channel:
        exists = channels < V.key_parts * V.key_part
        tiles: tl.tuple = ()
        for kind in tl.static_range(3):
            addresses = scratch_rows(scratch.decayed, first_row(round, chunk, head, kind, 3), channels, V.key_block, V)
            tiles += (tl.load(addresses, chunk.inside[:, None] & exists[None, :], 0.0),)
        whole = tl.load(scratch.decays + first_row(round, chunk, head, 0, 1) * V.key_block + channels, exists, 0.0)
        return Decayed((tiles[0],), (tiles[1],), (tiles[2],), whole[None, :])
    else:
        query, key = load_keys(inputs.query, chunk, head, channels, V), load_keys(inputs.key, chunk, head, channels, V)
        tokens = tl.arange(0, V.chunk)
        from_start = tl.load(stored(scratch, round, chunk, head, FROM_START) + tokens, chunk.inside, 0.0)
        to_end = tl.load(stored(scratch, round, chunk, head, TO_END) + tokens, chunk.inside, 0.0)
        whole = load_whole(scratch, round, chunk, head)
        return Decayed((query, from_start * inputs.scale), (key, from_start), (key, to_end), whole)
