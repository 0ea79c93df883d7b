"""The backward's first launch, which prepares the documents that span several key tiles.

It writes each row's delta from the output, the zero `dq` of queries that no key tile will visit, and the rows'
normalisers, which huge_scores.py describes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from packattn.attention.arguments import Arguments, Gradients, Upstream, strides
from packattn.core.replay import empty
from packattn.triton_kernels.compat.launcher import cached_kernel
from packattn.triton_kernels.huge_scores import correct_huge_rows, is_huge, pack_normalisers
from packattn.triton_kernels.pieces.listing import list_pieces
from packattn.triton_kernels.pieces.rule import Pieces, Split
from packattn.triton_kernels.plan.slots import SLOT_TOKENS, Slot, grid_size, load_slot, slots_over
from packattn.triton_kernels.tiles import (
    Backward,
    Inputs,
    Rows,
    View,
    load_tile,
    query_rows,
    row_offsets,
    store_tile,
    zeros,
)
from packattn.triton_kernels.variant import Variant
from packattn.triton_kernels.weights import finish_delta

CLEAR_BLOCK = tl.constexpr(512)
TILE_BYTES = tl.constexpr(8192)
# The cap is what the usual work needs. Without it the rare work on huge scores would halve the occupancy.
OPTIONS = {"num_warps": 4, "num_stages": 1, "maxnreg": 56, "enable_fp_fusion": True}


@cached_kernel(triton.jit, unaligned=["lse", "grad_lse", "sinks", "alibi_slopes"])
def delta_kernel(
    out: tl.tensor,
    grad_out: tl.tensor,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    sinks: tl.tensor,
    alibi_slopes: tl.tensor,
    spans: tl.tensor,
    key_spans: tl.tensor,
    slots: tl.tensor,
    delta: tl.tensor,
    normalisers: tl.tensor,
    grad_query: tl.tensor,
    counters: tl.tensor,
    pieces: Pieces,
    batch_stride: tl.int64,
    token_stride: tl.int64,
    head_stride: tl.int64,
    query_batch_stride: tl.int64,
    query_token_stride: tl.int64,
    query_head_stride: tl.int64,
    key_batch_stride: tl.int64,
    key_token_stride: tl.int64,
    key_head_stride: tl.int64,
    tokens: tl.int32,
    key_tokens: tl.int32,
    counter_count: tl.int32,
    scale: tl.tensor,
    softcap: tl.tensor,
    V: tl.constexpr,
    SHORT: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """The first three strides are those of `grad_out`.

    `counters` and `pieces` are the Hopper backward's, and preparing them here spares it a launch. It reads only the
    normalisers of huge rows, so the rest are written only if the portable backward will run.
    """
    unused = View(None, 0, 0, 0)
    inputs = Inputs(
        View(query, query_batch_stride, query_token_stride, query_head_stride),
        View(key, key_batch_stride, key_token_stride, key_head_stride),
        unused, spans, key_spans, slots, sinks, None, scale, softcap, None, None, alibi_slopes,
    )  # fmt: skip
    program, stride = tl.program_id(0), tl.num_programs(0)
    if counters is not None:
        for start in range(program * CLEAR_BLOCK, counter_count, stride * CLEAR_BLOCK):
            offsets = start + tl.arange(0, CLEAR_BLOCK)
            tl.store(counters + offsets, 0, offsets < counter_count)
    if pieces is not None and program == 0:
        list_pieces(pieces, slots, key_spans, key_tokens, S)

    grad_outs = View(grad_out, batch_stride, token_stride, head_stride)
    grad_queries = dense(grad_query, tokens, V.heads, V.head_size)
    backward = Backward(grad_outs, grad_queries, unused, unused, normalisers, grad_lse, delta)
    EVERY_NORMALISER: tl.constexpr = counters is None or V.holes
    prepare_rows(inputs, backward, out, lse, (tokens, key_tokens), V, SHORT, EVERY_NORMALISER)


@triton.jit
def prepare_rows(
    inputs: Inputs,
    backward: Backward,
    out: tl.tensor,
    lse: tl.tensor,
    token_counts: tl.tuple,
    V: tl.constexpr,
    SHORT: tl.constexpr,
    EVERY_NORMALISER: tl.constexpr,
    ALSO: tl.constexpr = None,
    held: tl.tuple = None,
    C: tl.constexpr = None,
) -> None:
    """The delta pass. `ALSO`, unless it is None, is a function that gets `held`, each tile of rows and `C`."""
    ROWS: tl.constexpr = TILE_BYTES // (V.block * V.element_bytes)
    # The first program may have listed the pieces, so it takes the last share, which is often empty.
    stride = tl.num_programs(0)
    program = tl.where(tl.program_id(0) == 0, stride, tl.program_id(0)) - 1
    spans, tokens, normalisers = inputs.query_spans, token_counts[0], backward.normalisers
    outs = dense(out, tokens, V.heads, V.value_size)
    # Go from the last slot to the first. The next launch starts at the first, and finds its data still in the L2.
    items = slots_over(inputs.slots, SHORT) * V.heads
    huge = tl.zeros([SLOT_TOKENS], tl.int1)
    for countdown in range(program, items, stride):
        slot, key_head, start = locate_rows(inputs.slots, items - 1 - countdown, V)
        rows = query_rows(spans, tokens, slot, key_head, start, V, SLOT_TOKENS)
        saved_lse = tl.load(lse + row_offsets(rows, tokens, V), rows.real, 0.0)
        if EVERY_NORMALISER:
            uncorrected = pack_normalisers(saved_lse, tl.zeros_like(saved_lse))
            tl.store(normalisers + row_offsets(rows, tokens, V), uncorrected, rows.real & ~is_huge(saved_lse))
        for first_row in range(start, end_of_rows(slot, start, V), ROWS):
            queries = query_rows(spans, tokens, slot, key_head, first_row, V, ROWS)
            output = load_tile(outs, queries, V, True).to(tl.float32)
            grad_out = load_tile(backward.grad_out, queries, V, True).to(tl.float32)
            sums = tl.sum(output * grad_out, 1)
            delta = finish_delta(sums, queries, row_offsets(queries, tokens, V), backward.grad_lse, backward.delta)
            blind = queries.real & (queries.begin >= queries.end)
            blind_queries = Rows(queries.batch, queries.tokens, queries.heads, blind, queries.begin, queries.end)
            store_tile(backward.grad_query, blind_queries, zeros(ROWS, V.head_block), V, False)
            if ALSO is not None:
                ALSO(held, (slot, key_head, first_row), queries, (output, grad_out, delta), C)
        huge |= is_huge(saved_lse)

    # In a loop of its own, so that it takes no registers from the one above.
    if tl.max(huge.to(tl.int32)):
        for countdown in range(program, items, stride):
            place = locate_rows(inputs.slots, items - 1 - countdown, V)
            correct_huge_rows(inputs, lse, normalisers, token_counts, *place, V)


@triton.jit
def locate_rows(slots: tl.tensor, item: tl.tensor, V: tl.constexpr) -> tuple:
    """An item's slot, key head and first row. A slot has `SLOT_TOKENS` rows for each head of a group."""
    slot, head = load_slot(slots, item // V.heads), item % V.heads
    return slot, head // V.group, ((item // V.heads - slot.first_slot) * V.group + head % V.group) * SLOT_TOKENS


@triton.jit
def end_of_rows(slot: Slot, start: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Where the rows of the item that begins at `start` end."""
    return tl.minimum(start + SLOT_TOKENS, (slot.query_end - slot.query_begin) * V.group)


@triton.jit
def dense(data: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr) -> View:
    return View(data, tokens.to(tl.int64) * (HEADS * SIZE), HEADS * SIZE, SIZE)


def prepare(
    arguments: Arguments,
    variant: Variant,
    upstream: Upstream,
    gradients: Gradients,
    counters: Tensor | None,
    short: int,
    pieces: Pieces | None = None,
    split: Split | None = None,
) -> Tensor:
    """Prepare the irregular documents and those longer than `short`, and return the normalisers."""
    grad_out, grad_lse, out, lse = upstream  # all but `grad_out` are contiguous
    query, key, sinks = arguments.query, arguments.key, arguments.sinks
    normalisers = empty(lse, *lse.shape, dtype=torch.int64)
    delta_kernel.launch(
        grid_size(arguments.slots, variant.heads),
        (
            *(out, grad_out, lse, grad_lse, query, key, sinks, arguments.alibi_slopes),
            *(arguments.queries, arguments.keys, arguments.slots),
            *(gradients.delta, normalisers, gradients.query, counters, pieces),
            *(*strides(grad_out), *strides(query), *strides(key), out.shape[-3], key.shape[-3]),
            *(0 if counters is None else counters.numel(), arguments.score_scale, float(arguments.softcap)),
            *(variant, short, split),
        ),
        OPTIONS,
    )
    return normalisers
