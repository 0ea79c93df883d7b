"""The portable backward for long documents.

It finds `dq` by query tile and `dk` and `dv` by key tile. That repeats two of the five products, and in return no two
programs add to the same gradient.
"""

import triton
import triton.language as tl

from packattn.triton_kernels.compat.launcher import CachedKernel
from packattn.triton_kernels.huge_scores import load_normalisers
from packattn.triton_kernels.plan.slots import SLOT_TOKENS, Slot
from packattn.triton_kernels.portable.traversal import locate_item, over_key_tiles
from packattn.triton_kernels.tiles import (
    Backward,
    Inputs,
    Rows,
    hull,
    key_rows,
    load_tile,
    multiply,
    query_rows,
    row_offsets,
    store_tile,
)
from packattn.triton_kernels.weights import (
    drop,
    exponent,
    less_alibi,
    load_alibi,
    score,
    survivors,
    visible,
)


@triton.jit
def _load_queries(
    inputs: Inputs, backward: Backward, tokens: tl.tuple, slot: Slot, queries: Rows, V: tl.constexpr
) -> tuple:
    offsets = row_offsets(queries, tokens[0], V)
    lse, corrections = load_normalisers(backward.normalisers + offsets, queries.real)
    delta = tl.load(backward.delta + offsets, queries.real, 0.0)
    query, grad_out = load_tile(inputs.query, queries, V, False), load_tile(backward.grad_out, queries, V, True)
    return query, grad_out, (lse, corrections, delta), load_alibi(inputs, tokens[0], slot, queries, V)


@triton.jit
def _differentiate(
    inputs: Inputs,
    products: tl.tensor,
    grad_weights: tl.tensor,
    row_terms: tl.tuple,
    mask: tl.tensor,
    kept: tl.tensor,
    alibi: tl.tuple,
    keys: Rows,
    V: tl.constexpr,
    BY_KEY: tl.constexpr,
) -> tuple:
    """The weights after dropout, and the gradient of the scaled products."""
    lse, corrections, delta = row_terms
    scores, slope = score(products, inputs.scale, inputs.softcap, V)
    scores = less_alibi(scores, alibi, keys, V, BY_KEY)
    weights = tl.where(mask, tl.exp2(exponent(scores - lse, corrections)), 0.0)
    return drop(inputs, weights, kept, V), weights * slope * (drop(inputs, grad_weights, kept, V) - delta)


@triton.jit
def _add_query_gradient(
    total: tl.tensor, held: tl.tuple, inputs: Inputs, queries: Rows, keys: Rows, V: tl.constexpr
) -> tl.tensor:
    query, grad_out, row_terms, alibi = held
    key, value = load_tile(inputs.key, keys, V, False), load_tile(inputs.value, keys, V, True)
    products, grad_weights = multiply(query, key.T, V), multiply(grad_out, value.T, V)
    mask, kept = visible(queries, keys, V), survivors(inputs, queries, keys, V, False)
    _, grad_scores = _differentiate(
        inputs, products, grad_weights, [term[:, None] for term in row_terms], mask, kept, alibi, keys, V, False
    )
    return multiply(grad_scores.to(key.dtype), key, V, total)


@triton.jit
def query_gradient(
    inputs: Inputs,
    backward: Backward,
    tokens: tl.tuple,
    slot: Slot,
    key_head: tl.tensor,
    queries: Rows,
    V: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    held, place = _load_queries(inputs, backward, tokens, slot, queries, V), (tokens[1], slot, key_head)
    total = over_key_tiles(
        _add_query_gradient, tl.zeros(held[0].shape, tl.float32), held, inputs, place, queries, V, KEYS
    )
    store_tile(backward.grad_query, queries, total * inputs.scale, V, False)


@triton.jit
def _key_gradients(
    inputs: Inputs, backward: Backward, tokens: tl.tuple, slot: Slot, keys: Rows, V: tl.constexpr, ROWS: tl.constexpr
) -> None:
    key, value = load_tile(inputs.key, keys, V, False), load_tile(inputs.value, keys, V, True)
    grad_key, grad_value = tl.zeros(key.shape, tl.float32), tl.zeros(value.shape, tl.float32)
    begin, end = hull(keys)
    for first_row in range((begin - slot.query_begin) * V.group, (end - slot.query_begin) * V.group, ROWS):
        queries = query_rows(inputs.query_spans, tokens[0], slot, keys.heads, first_row, V, ROWS)
        query, grad_out, row_terms, alibi = _load_queries(inputs, backward, tokens, slot, queries, V)
        products, grad_weights = multiply(key, query.T, V), multiply(value, grad_out.T, V)
        mask, kept = visible(keys, queries, V), survivors(inputs, queries, keys, V, True)
        weights, grad_scores = _differentiate(
            inputs, products, grad_weights, [term[None, :] for term in row_terms], mask, kept, alibi, keys, V, True
        )
        grad_value = multiply(weights.to(query.dtype), grad_out, V, grad_value)
        grad_key = multiply(grad_scores.to(query.dtype), query, V, grad_key)
    store_tile(backward.grad_key, keys, grad_key * inputs.scale, V, False)
    store_tile(backward.grad_value, keys, grad_value, V, True)


@CachedKernel
@triton.jit(do_not_specialize=["query_tokens", "key_tokens", "last_class"])
def backward_kernel(
    inputs: Inputs,
    backward: Backward,
    query_tokens: tl.tensor,
    key_tokens: tl.tensor,
    last_class: tl.tensor,
    V: tl.constexpr,
    QUERY_ROWS: tl.constexpr,
    QUERY_KEYS: tl.constexpr,
    KEY_ROWS: tl.constexpr,
    KEY_KEYS: tl.constexpr,
) -> None:
    """The gradients of the classes up to `last_class`. The grid's first row takes key tiles, its second query tiles."""
    tokens = (query_tokens, key_tokens)
    slot_heads = tl.load(inputs.slots + last_class).to(tl.int64) * V.key_heads
    if tl.program_id(1) == 0:
        KEY_TILES: tl.constexpr = SLOT_TOKENS // KEY_KEYS
        for item in range(tl.program_id(0), slot_heads * KEY_TILES, tl.num_programs(0)):
            slot, key_head, tile, tiles = locate_item(inputs, item, V, KEY_TILES)
            first_key = slot.key_begin + tile * KEY_KEYS
            if first_key < slot.key_end:
                keys = key_rows(inputs.key_spans, tokens[1], slot, key_head, first_key, KEY_KEYS)
                _key_gradients(inputs, backward, tokens, slot, keys, V, KEY_ROWS)
    else:
        QUERY_TILES: tl.constexpr = SLOT_TOKENS * V.group // QUERY_ROWS
        for item in range(tl.program_id(0), slot_heads * QUERY_TILES, tl.num_programs(0)):
            slot, key_head, tile, tiles = locate_item(inputs, item, V, QUERY_TILES)
            first_row = (tiles - 1 - tile) * QUERY_ROWS
            if first_row < (slot.query_end - slot.query_begin) * V.group:
                queries = query_rows(inputs.query_spans, tokens[0], slot, key_head, first_row, V, QUERY_ROWS)
                query_gradient(inputs, backward, tokens, slot, key_head, queries, V, QUERY_KEYS)
