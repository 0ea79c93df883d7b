"""The portable forward: online softmax over the key tiles that a tile of queries sees."""

import triton
import triton.language as tl

from packattn.triton_kernels.compat.launcher import CachedKernel
from packattn.triton_kernels.plan.slots import SLOT_TOKENS, Slot
from packattn.triton_kernels.portable.traversal import locate_item, over_key_tiles
from packattn.triton_kernels.tiles import (
    Inputs,
    Rows,
    View,
    load_tile,
    multiply,
    query_rows,
    row_offsets,
    store_tile,
    zeros,
)
from packattn.triton_kernels.weights import (
    drop,
    extend_softmax,
    inverse,
    less_alibi,
    load_alibi,
    score,
    start_softmax,
    survivors,
    visible,
)


@triton.jit
def _attend_tile(
    state: tl.tuple, held: tl.tuple, inputs: Inputs, queries: Rows, keys: Rows, V: tl.constexpr
) -> tl.tuple:
    largest, total, result = state
    query, alibi = held
    key, value = load_tile(inputs.key, keys, V, False), load_tile(inputs.value, keys, V, True)
    scores, _ = score(multiply(query, key.T, V), inputs.scale, inputs.softcap, V)
    scores = less_alibi(scores, alibi, keys, V, False)
    weights, decay, largest, total = extend_softmax(scores, visible(queries, keys, V), largest, total)
    weights = drop(inputs, weights, survivors(inputs, queries, keys, V, False), V)
    return largest, total, multiply(weights.to(value.dtype), value, V, result * decay[:, None])


@triton.jit
def _attend(
    inputs: Inputs,
    out: View,
    lse: tl.tensor,
    tokens: tl.tuple,
    slot: Slot,
    key_head: tl.tensor,
    queries: Rows,
    V: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    query = load_tile(inputs.query, queries, V, False)
    largest, total = start_softmax(inputs.sinks, queries)
    state, place = (largest, total, zeros(query.shape[0], V.value_block)), (tokens[1], slot, key_head)
    held = query, load_alibi(inputs, tokens[0], slot, queries, V)
    largest, total, result = over_key_tiles(_attend_tile, state, held, inputs, place, queries, V, KEYS)
    store_tile(out, queries, result * inverse(total)[:, None], V, True)
    tl.store(lse + row_offsets(queries, tokens[0], V), largest + tl.log(total), queries.real)


@CachedKernel
@triton.jit(do_not_specialize=["query_tokens", "key_tokens", "last_class"])
def forward_kernel(
    inputs: Inputs,
    out: View,
    lse: tl.tensor,
    query_tokens: tl.tensor,
    key_tokens: tl.tensor,
    last_class: tl.tensor,
    V: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Attend the documents of the classes up to `last_class`."""
    SLOT_TILES: tl.constexpr = SLOT_TOKENS * V.group // ROWS
    tokens = (query_tokens, key_tokens)
    items = tl.load(inputs.slots + last_class).to(tl.int64) * (V.key_heads * SLOT_TILES)
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        slot, key_head, tile, tiles = locate_item(inputs, item, V, SLOT_TILES)
        first_row = (tiles - 1 - tile) * ROWS
        if first_row < (slot.query_end - slot.query_begin) * V.group:
            queries = query_rows(inputs.query_spans, tokens[0], slot, key_head, first_row, V, ROWS)
            _attend(inputs, out, lse, tokens, slot, key_head, queries, V, KEYS)
