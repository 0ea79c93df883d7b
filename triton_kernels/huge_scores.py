"""Keeps the backward's weights summing to 1 where the scores are so large that fp32 cannot hold their `lse`.

The backward rebuilds a weight as `exp(score - lse)`. If 200 keys tie at a score of 1e11, `lse = 1e11 + log(200)` rounds
to 1e11, and each would get a weight of 1. So for a row with a huge `lse`, the delta pass walks the keys again to find
what was rounded away. That is the row's *correction*, which is added to the base-2 logarithms of its weights.

A row's *normaliser* is one int64: the bits of its `lse` in the low half, and those of its correction in the high half.
"""

import triton
import triton.language as tl

from packattn.triton_kernels.plan.slots import SLOT_TOKENS, Slot
from packattn.triton_kernels.portable.traversal import over_key_tiles
from packattn.triton_kernels.tiles import Inputs, Rows, load_columns, multiply, query_rows, row_offsets, zeros
from packattn.triton_kernels.weights import (
    LOG2E,
    NEVER,
    extend_softmax,
    less_alibi,
    load_alibi,
    score,
    start_softmax,
    visible,
)

# Under this, rounding `lse` moves a weight by at most 2^-9, as does rounding its own score.
HUGE_LSE = tl.constexpr(65536.0)
# Up to this, `lse` may be scaled to base 2 before it is subtracted, which makes a weight one `fma` and one `exp2`.
LARGEST_SCALED_LSE = tl.constexpr(128.0)
# Small tiles, so that this rare work adds no registers and little shared memory to the delta pass.
SIDE = tl.constexpr(16)
COLUMNS = tl.constexpr(32)


@triton.jit
def is_huge(lse: tl.tensor) -> tl.tensor:
    return (tl.abs(lse) >= HUGE_LSE) & (lse != NEVER)


@triton.jit
def pack_normalisers(lse: tl.tensor, corrections: tl.tensor) -> tl.tensor:
    return lse.to(tl.uint32, bitcast=True).to(tl.int64) | corrections.to(tl.int32, bitcast=True).to(tl.int64) << 32


@triton.jit
def load_normalisers(addresses: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The rows' `lse` and corrections, in one load."""
    words = tl.load(addresses, wanted, 0)
    return words.to(tl.int32).to(tl.float32, bitcast=True), (words >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _add_keys(state: tl.tuple, alibi: tl.tuple, inputs: Inputs, queries: Rows, keys: Rows, V: tl.constexpr) -> tuple:
    products = zeros(SIDE, SIDE)
    for first in range(0, V.head_size, COLUMNS):
        query = load_columns(inputs.query, queries, first, V, COLUMNS)
        products = multiply(query, load_columns(inputs.key, keys, first, V, COLUMNS).T, V, products)
    scores, _ = score(products, inputs.scale, inputs.softcap, V)
    scores = less_alibi(scores, alibi, keys, V, False)
    _, _, largest, total = extend_softmax(scores, visible(queries, keys, V), *state)
    return largest, total


@triton.jit
def _find_normalisers(
    inputs: Inputs, place: tl.tuple, queries: Rows, lse: tl.tensor, alibi: tl.tuple, V: tl.constexpr
) -> tl.tensor:
    largest, total = over_key_tiles(
        _add_keys, start_softmax(inputs.sinks, queries), alibi, inputs, place, queries, V, SIDE
    )
    excess = tl.log(total)
    if V.element_bytes == 2 and V.block > 256:
        # The CUDA forward sums these products in two halves, so its `lse` may be whole units in the last place from the
        # scores of the backward, which are those found here. Their own takes its place.
        lse = largest + excess
    lost, lost_here = (largest - lse) + excess, (largest - (largest + excess)) + excess
    # If these scores were rounded otherwise than the forward's, `lost` is off by whole units in their last place. What
    # rounding loses from the sum found here is then the same, and free of that error.
    return pack_normalisers(lse, -LOG2E * tl.where(tl.abs(lost) <= tl.abs(lost_here) + 1e-3, lost, lost_here))


@triton.jit
def correct_huge_rows(
    inputs: Inputs,
    lse: tl.tensor,
    normalisers: tl.tensor,
    tokens: tl.tuple,
    slot: Slot,
    key_head: tl.tensor,
    start: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Write the normalisers of those of the `SLOT_TOKENS` rows from `start` whose `lse` is huge."""
    for first_row in range(start, start + SLOT_TOKENS, SIDE):
        queries = query_rows(inputs.query_spans, tokens[0], slot, key_head, first_row, V, SIDE)
        offsets = row_offsets(queries, tokens[0], V)
        saved = tl.load(lse + offsets, queries.real, 0.0)
        alibi = load_alibi(inputs, tokens[0], slot, queries, V)
        found = _find_normalisers(inputs, (tokens[1], slot, key_head), queries, saved, alibi, V)
        tl.store(normalisers + offsets, found, is_huge(saved))
